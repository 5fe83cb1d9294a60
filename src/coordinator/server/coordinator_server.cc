#include "coordinator/server/coordinator_server.h"

#include <utility>

#include "base/status.h"

namespace muster {

absl::StatusOr<std::unique_ptr<CoordinatorHost>> CoordinatorHost::Start(Options options) {
  std::unique_ptr<CoordinatorHost> host(new CoordinatorHost);
  // The store may take long to read, which must not count as the members' silence.
  MUSTER_ASSIGN_OR_RETURN(host->hub_, Hub::Start(std::move(options.hub)));
  options.coordinator.on_fresh_start = [hub = host->hub_.get()] {
    hub->Reset();
    hub->Flush();
  };
  MUSTER_ASSIGN_OR_RETURN(host->coordinator_, Coordinator::Start(std::move(options.coordinator)));
  MUSTER_ASSIGN_OR_RETURN(host->server_,
                          Server::Start(*host->coordinator_, options.server, host->hub_.get()));
  return host;
}

CoordinatorHost::~CoordinatorHost() {
  if (server_) coordinator_->Flush();
}

absl::Status CoordinatorHost::health() const {
  absl::Status health = coordinator_->health();
  health.Update(hub_->health());
  return health;
}

}  // namespace muster
