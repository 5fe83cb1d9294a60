#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/server.h"
#include "net/address.h"

namespace muster {

// A whole coordinator: the quorum service and the store service, on one port. Destroying it
// delivers the answers that are under way, and then closes every connection. Thread-safe.
class CoordinatorServer {
 public:
  struct Options {
    QuorumService::Options quorum_service;
    StoreService::Options store_service;
    Server::Options server;
  };

  static absl::StatusOr<std::unique_ptr<CoordinatorServer>> Start(Options options);
  CoordinatorServer(const CoordinatorServer&) = delete;
  CoordinatorServer& operator=(const CoordinatorServer&) = delete;
  ~CoordinatorServer();

  const HostPort& address() const { return server_->address(); }  // With the port that was taken.
  QuorumService& quorum_service() const { return *quorum_service_; }
  StoreService& store_service() const { return *store_service_; }

  absl::Status health() const;  // That of both.

 private:
  CoordinatorServer() = default;

  std::unique_ptr<StoreService> store_service_;
  std::unique_ptr<QuorumService> quorum_service_;
  std::unique_ptr<Server> server_;  // Last, so that it stops first.
};

}  // namespace muster
