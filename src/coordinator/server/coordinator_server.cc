#include "coordinator/server/coordinator_server.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/status.h"
#include "coordinator/compat/torchft/lighthouse_service.h"
#include "coordinator/compat/xla/xla_adapter.h"
#include "coordinator/http/coordinator_pages.h"
#include "coordinator/http/lighthouse_pages.h"
#include "coordinator/server/health_service.h"
#include "coordinator/server/native_methods.h"
#include "net/certificates.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "net/token.h"
#include "protocol/store/options.h"
#include "rpc/grpc/service.h"

namespace muster {
namespace {

Port::Options PortOptions(const ServerOptions& options, const SocketAddress& bound,
                          absl::Duration silence, std::shared_ptr<AllowList> allow) {
  // torchft's clients have no call open between their heartbeats.
  const absl::Duration between_calls =
      options.lighthouse ? options.lighthouse->heartbeat_timeout : absl::ZeroDuration();
  HostPort here = bound.host_port();
  if (bound.is_unspecified()) here.host = "127.0.0.1";
  // The user's own certificate is for the name that clients dial.
  if (options.tls && !bound.is_loopback())
    here.host = options.name.empty() ? OwnHostName() : options.name;
  return {
      .audience = options.allow_only ? Port::Audience::kLoopbackAndAllowed : Port::Audience::kAll,
      .allow = allow ? std::move(allow) : std::make_shared<AllowList>(options.allow, false),
      // An XLA client sends a value in one message. The other methods have lower limits.
      .max_message_bytes = store::kMaxBatchBytes,
      .allowed_silence = std::max(silence, between_calls),
      .longest_idle = std::max(absl::Minutes(1), between_calls),
      .tls = options.tls ? *options.tls : ServerTls{IdentityOf(options.token, options.name)},
      .listing = LocalJob{{here}, options.token, !options.tls, options.is_private}};
}

std::vector<status::TorchftReplica> ReplicasOf(torchft::LighthouseService& lighthouse) {
  const torchft::LighthouseService::View view = lighthouse.view();
  std::map<std::string, status::TorchftReplica> known;
  for (const auto& alive : view.alive) known[alive.replica_id] = {alive.replica_id};
  for (const torchft::QuorumMember& member : view.previous->participants) {
    known[member.replica_id] = {member.replica_id, member.step, /*in_quorum=*/true};
  }
  std::vector<status::TorchftReplica> replicas;
  replicas.reserve(known.size());
  for (auto& [name, replica] : known) replicas.push_back(std::move(replica));
  return replicas;
}

Port::Services MakeServices(QuorumService& quorum_service, StoreService& store_service,
                            const ServerOptions& options, const std::shared_ptr<AllowList>& allow) {
  const auto admits = std::bind_front(&AllowList::Admits, allow);
  std::shared_ptr<torchft::LighthouseService> lighthouse;
  if (options.lighthouse) {
    const auto fenced = [admits, &quorum_service](const SocketAddress& peer) {
      return admits(peer) && quorum_service.health().ok();
    };
    lighthouse = std::make_shared<torchft::LighthouseService>(*options.lighthouse, fenced);
  }
  const auto report = [&quorum_service, &store_service, standalone = options.standalone,
                       torchft = lighthouse.get()] {
    status::Report whole = quorum_service.report();
    whole.standalone = standalone;
    whole.store = store_service.summary();
    if (torchft != nullptr) whole.torchft = ReplicasOf(*torchft);
    return whole;
  };
  const auto is_torchft_job = [&quorum_service, torchft = lighthouse.get()] {
    return !ReplicasOf(*torchft).empty() && quorum_service.status().replicas.empty();
  };
  Port::Services services = {
      .http = CoordinatorPages(
          quorum_service, options, report,
          lighthouse ? LighthousePages(*lighthouse, options.token, admits) : nullptr,
          is_torchft_job)};
  services.streams = NativeService(quorum_service, store_service, options, report);
  services.rpc.push_back(HealthService([&quorum_service] { return quorum_service.health().ok(); }));
  services.rpc.push_back(MakeXlaAdapter(store_service, admits));
  if (lighthouse) services.rpc.push_back(lighthouse);
  return services;
}

absl::StatusOr<UniqueFd> ListenerOf(const ServerOptions& options) {
  if (options.listener < 0) return ListenTcp(options.bind);
  UniqueFd copy(fcntl(options.listener, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return ErrnoError("cannot listen on " + options.bind.ToString());
  return copy;
}

}  // namespace

absl::Status ServerOptions::Complete() {
  if (!token.empty()) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const Token found, FindToken());
  if (!IsLoopbackHost(bind.host)) MUSTER_RETURN_IF_ERROR(found.on_other_hosts);
  token = found.secret;
  if (!found.given()) owner = "";
  admits_own_user = !found.given() && !tls;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Port>> OpenPort(ServerOptions& options, Port::Services services,
                                               absl::Duration silence,
                                               std::shared_ptr<AllowList> allow) {
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ListenerOf(options));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
  MUSTER_RETURN_IF_ERROR(CheckTokenFor(bound, options.token));
  options.bind.port = bound.host_port().port;
  return Port::Open(std::move(listener), PortOptions(options, bound, silence, std::move(allow)),
                    std::move(services));
}

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.server.Complete());
  const absl::Duration silence = std::max({options.quorum_service.quorum.heartbeat_timeout,
                                           options.store_service.heartbeat_timeout,
                                           options.store_service.xla_heartbeat_timeout});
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
  const auto allow =
      std::make_shared<AllowList>(options.server.allow, options.server.admits_own_user);
  Port::Services services = MakeServices(*coordinator->quorum_service_,
                                         *coordinator->store_service_, options.server, allow);
  MUSTER_ASSIGN_OR_RETURN(coordinator->port_,
                          OpenPort(options.server, std::move(services), silence, allow));
  coordinator->address_ = options.server.bind;
  return coordinator;
}

CoordinatorServer::~CoordinatorServer() {
  if (port_) quorum_service_->Flush();
}

absl::Status CoordinatorServer::health() const {
  absl::Status health = quorum_service_->health();
  health.Update(store_service_->health());
  return health;
}

}  // namespace muster
