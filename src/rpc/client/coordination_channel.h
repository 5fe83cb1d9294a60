#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/coordination_client.h"
#include "protocol/store/calls.h"
#include "rpc/client/store_link.h"

namespace muster {

// What a CoordinationClient and its Stores share. Thread-safe.
class CoordinationChannel {
 public:
  static absl::StatusOr<std::shared_ptr<CoordinationChannel>> Create(
      CoordinationClient::Options options);

  absl::Status Connect();
  absl::Status Shutdown();
  void Disconnect();
  void Close();  // The client is being destroyed.

  // The reply's status is OK.
  absl::StatusOr<store::Reply> Call(store::Request request,
                                    const std::optional<StoreLink::Wait>& wait = std::nullopt);

  absl::Status Barrier(const std::string& name, absl::Duration timeout,
                       const std::vector<int>& ranks);

  absl::Status health() const;
  std::optional<SocketAddress> service() const;

 private:
  struct Rounds {
    std::int64_t next = 0;
    bool waiting = false;
  };

  CoordinationChannel(CoordinationClient::Options options, std::vector<HostPort> addresses);
  absl::StatusOr<std::shared_ptr<StoreLink>> CurrentLink() const;

  const CoordinationClient::Options options_;
  const std::vector<HostPort> addresses_;

  std::atomic<bool> hung_up_ = false;
  std::mutex lifecycle_mutex_;
  std::optional<absl::Status> shutdown_;

  mutable std::mutex mutex_;
  std::shared_ptr<StoreLink> link_;  // From the start of Connect(), unless that fails.
  std::unordered_map<std::string, Rounds> barriers_;
};

}  // namespace muster
