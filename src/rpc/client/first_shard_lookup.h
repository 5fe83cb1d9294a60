#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/cancellation.h"
#include "net/token.h"
#include "protocol/quorum/messages.h"
#include "rpc/client/stream_link.h"

namespace muster {

// Asks the coordinator where a replica's first shard waits for the others, and listens for news.
class FirstShardLookup final : private StreamLink::Handler {
 public:
  struct Result {
    LookupResponse first_shard;
    SocketAddress coordinator;               // Where it answered.
    std::shared_ptr<Cancellation> outdated;  // Cancelled when Next() has more to tell.
  };

  FirstShardLookup(const std::vector<HostPort>& coordinators, const Credential& credential,
                   LookupRequest lookup);
  FirstShardLookup(const FirstShardLookup&) = delete;
  FirstShardLookup& operator=(const FirstShardLookup&) = delete;
  ~FirstShardLookup() override;

  // Gives each process of the first shard once. Interruptible. Any error but these is a refusal.
  //   DeadlineExceeded: the message says what was heard last.
  absl::StatusOr<Result> Next(absl::Time deadline);

 private:
  void OnConnected(const SocketAddress& coordinator) override;
  absl::StatusOr<bool> OnBytes(const std::string& bytes) override;
  bool OnDisconnected(const absl::Status& why) override;
  absl::Time OnTick() override { return absl::InfiniteFuture(); }

  void Announce();  // Needs the lock.

  const LookupRequest lookup_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<SocketAddress> coordinator_;
  std::optional<LookupResponse> first_shard_;
  bool fresh_ = false;
  std::shared_ptr<Cancellation> outdated_;
  absl::Status outage_;
  absl::Status refusal_;
  StreamLink link_;
};

}  // namespace muster
