#include "server/coordinator_host.h"

#include <utility>

#include "base/status.h"

namespace muster {

absl::StatusOr<std::unique_ptr<CoordinatorHost>> CoordinatorHost::Start(Options options) {
  std::unique_ptr<CoordinatorHost> host(new CoordinatorHost);
  options.coordinator.on_fresh_start = [self = host.get()] { self->hub_->Reset(); };
  MUSTER_ASSIGN_OR_RETURN(host->coordinator_, Coordinator::Start(std::move(options.coordinator)));
  MUSTER_ASSIGN_OR_RETURN(host->hub_, Hub::Start(std::move(options.hub)));
  MUSTER_ASSIGN_OR_RETURN(host->server_,
                          Server::Start(*host->coordinator_, options.server, host->hub_.get()));
  return host;
}

absl::Status CoordinatorHost::health() const {
  absl::Status health = coordinator_->health();
  health.Update(hub_->health());
  return health;
}

}  // namespace muster
