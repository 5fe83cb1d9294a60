#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/server/coordinator_server.h"
#include "muster/coordination_client.h"

namespace muster::test {

// For timeouts that must not fire.
inline constexpr absl::Duration kLong = absl::Minutes(10);
inline constexpr absl::Duration kShort = absl::Milliseconds(50);

template <typename Function>
auto Async(Function function) {
  return std::async(std::launch::async, std::move(function));
}

// Options with no timeout that a test can reach. The client does not shut down when destroyed.
CoordinationClient::Options LongTimeoutOptions(const std::string& address, int rank);

// An address of loopback on which nothing listens.
std::string ClosedAddress();

// A coordinator and its clients, in this process and over real sockets.
class Cluster {
 public:
  using Adjust = std::function<void(CoordinationClient::Options&)>;

  explicit Cluster(const store::Options& options, const std::string& token = "");

  CoordinationClient MakeClient(int rank, const Adjust& adjust = {}) const;
  void ConnectAll(const Adjust& adjust = {});
  CoordinationClient& operator[](int rank) { return *clients_.at(rank); }
  void Destroy(int rank) { clients_.at(rank).reset(); }

  const HostPort& address() const { return address_; }
  store::Summary summary() const { return host_->store_service().summary(); }
  // Waits until the service says that it is waiting, in these words.
  [[nodiscard]] bool Says(const std::string& wait) const;
  void StopService() { host_.reset(); }

 private:
  int ranks_;
  std::string token_;
  std::unique_ptr<CoordinatorServer> host_;
  HostPort address_;
  std::vector<std::unique_ptr<CoordinationClient>> clients_;
};

}  // namespace muster::test
