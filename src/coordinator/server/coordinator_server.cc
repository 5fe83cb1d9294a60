#include "coordinator/server/coordinator_server.h"

#include <utility>

#include "base/status.h"

namespace muster {

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(Options options) {
  std::unique_ptr<CoordinatorServer> coordinator(new CoordinatorServer);
  // The store may take long to read, which must not count as the members' silence.
  MUSTER_ASSIGN_OR_RETURN(coordinator->store_service_,
                          StoreService::Start(std::move(options.store_service)));
  options.quorum_service.on_fresh_start = [store_service = coordinator->store_service_.get()] {
    store_service->Reset();
    store_service->Flush();
  };
  MUSTER_ASSIGN_OR_RETURN(coordinator->quorum_service_,
                          QuorumService::Start(std::move(options.quorum_service)));
  MUSTER_ASSIGN_OR_RETURN(coordinator->server_,
                          Server::Start(*coordinator->quorum_service_, options.server,
                                        coordinator->store_service_.get()));
  return coordinator;
}

CoordinatorServer::~CoordinatorServer() {
  if (server_) quorum_service_->Flush();
}

absl::Status CoordinatorServer::health() const {
  absl::Status health = quorum_service_->health();
  health.Update(store_service_->health());
  return health;
}

}  // namespace muster
