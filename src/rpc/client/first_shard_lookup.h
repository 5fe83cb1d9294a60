#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/cancellation.h"
#include "rpc/client/coordinator_link.h"

namespace muster {

// Asks the coordinator where a replica's leader waits for its followers, and listens for news.
class LeaderSearch final : private CoordinatorLink::Handler {
 public:
  struct Finding {
    Leader leader;
    SocketAddress coordinator;               // Where it answered.
    std::shared_ptr<Cancellation> outdated;  // Cancelled when Next() has more to tell.
  };

  LeaderSearch(const std::vector<HostPort>& coordinators, const std::string& token,
               Inquiry inquiry);
  LeaderSearch(const LeaderSearch&) = delete;
  LeaderSearch& operator=(const LeaderSearch&) = delete;
  ~LeaderSearch() override;

  // Gives each process that leads once. Interruptible. Any error but these is a refusal.
  //   DeadlineExceeded: the message says what was heard last.
  absl::StatusOr<Finding> Next(absl::Time deadline);

 private:
  void OnConnected(const SocketAddress& coordinator) override;
  void OnMessage(const CoordinatorMessage& message) override;
  bool OnDisconnected(const absl::Status& why) override;
  absl::Time OnTick() override { return absl::InfiniteFuture(); }

  void Announce();  // Needs the lock.

  const Inquiry inquiry_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<SocketAddress> coordinator_;
  std::optional<Leader> leader_;
  bool fresh_ = false;
  std::shared_ptr<Cancellation> outdated_;
  absl::Status outage_;
  absl::Status refusal_;
  CoordinatorLink link_;
};

}  // namespace muster
