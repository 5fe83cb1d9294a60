#include "muster/coordination_service.h"

#include <mutex>
#include <utility>

#include "base/checks.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "coordinator/server/coordinator_server.h"
#include "coordinator/server/free_ports.h"

namespace muster {
namespace {

absl::StatusOr<ServerOptions> ServerOptionsFrom(const CoordinationService::Options& options) {
  const absl::StatusOr<HostPort> bind = HostPort::Parse(options.bind_address);
  if (!bind.ok()) return WithContext(bind.status(), "bind_address");
  ServerOptions server = {.bind = *bind, .token = options.token};
  MUSTER_ASSIGN_OR_RETURN(server.allow, ParseRanges(options.allow));
  MUSTER_ASSIGN_OR_RETURN(server.tls, ReadServerTls(TlsFiles::OfThisServer()));
  server.lighthouse = {.heartbeat_timeout = options.heartbeat_timeout.value_or(absl::Seconds(5))};
  return server;
}

absl::Status Validate(const CoordinationService::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckRange("node_count", options.node_count, 1, kMaxRanks));
  return CheckTimeouts({{"heartbeat_timeout", options.heartbeat_timeout.value_or(absl::Seconds(1))},
                        {"registration_timeout", options.registration_timeout},
                        {"shutdown_timeout", options.shutdown_timeout}});
}

}  // namespace

class CoordinationService::Impl {
 public:
  std::string address;
  std::mutex mutex;
  std::unique_ptr<CoordinatorServer> coordinator;
};

absl::StatusOr<CoordinationService> CoordinationService::Start(const Options& options) {
  MUSTER_RETURN_IF_ERROR(Validate(options));
  CoordinatorServer::Options coordinator;
  MUSTER_ASSIGN_OR_RETURN(coordinator.server, ServerOptionsFrom(options));
  coordinator.quorum_service.quorum.expected_replicas = options.node_count;
  coordinator.store_service.store = {.ranks = options.node_count,
                                     .recoverable = options.recoverable,
                                     .registration_timeout = options.registration_timeout,
                                     .shutdown_timeout = options.shutdown_timeout};
  coordinator.store_service.on_trouble = [](const std::string& line) { LogWarning(line); };
  if (const std::optional<absl::Duration> timeout = options.heartbeat_timeout) {
    coordinator.quorum_service.quorum.heartbeat_timeout = *timeout;
    coordinator.store_service.heartbeat_timeout = *timeout;
    coordinator.store_service.xla_heartbeat_timeout = *timeout;
  }

  const bool takes_free_port = coordinator.server.bind.port == 0;
  auto impl = std::make_unique<Impl>();
  MUSTER_ASSIGN_OR_RETURN(impl->coordinator, CoordinatorServer::Start(std::move(coordinator)));
  if (takes_free_port) NoteFreePortTaken(impl->coordinator->address().port);
  impl->address = impl->coordinator->address().ToString();
  return CoordinationService(std::move(impl));
}

CoordinationService::CoordinationService(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
CoordinationService::CoordinationService(CoordinationService&&) noexcept = default;
CoordinationService& CoordinationService::operator=(CoordinationService&&) noexcept = default;
CoordinationService::~CoordinationService() = default;

std::string CoordinationService::address() const { return impl_->address; }

void CoordinationService::Shutdown() {
  const std::lock_guard lock(impl_->mutex);
  impl_->coordinator.reset();
}

}  // namespace muster
