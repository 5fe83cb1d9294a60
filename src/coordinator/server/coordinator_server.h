#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/server.h"
#include "net/address.h"

namespace muster {

// A whole coordinator: the quorum machine and the coordination service, on one port. Destroying it
// delivers the answers that are under way, and then closes every connection. Thread-safe.
class CoordinatorHost {
 public:
  struct Options {
    Coordinator::Options coordinator;
    Hub::Options hub;
    Server::Options server;
  };

  static absl::StatusOr<std::unique_ptr<CoordinatorHost>> Start(Options options);
  CoordinatorHost(const CoordinatorHost&) = delete;
  CoordinatorHost& operator=(const CoordinatorHost&) = delete;
  ~CoordinatorHost();

  const HostPort& address() const { return server_->address(); }  // With the port that was taken.
  Coordinator& coordinator() const { return *coordinator_; }
  Hub& hub() const { return *hub_; }

  absl::Status health() const;  // That of both.

 private:
  CoordinatorHost() = default;

  std::unique_ptr<Hub> hub_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Server> server_;  // Last, so that it stops first.
};

}  // namespace muster
