#include "coordinator/server/coordinator_server.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "coordinator/compat/torchft/lighthouse_service.h"
#include "coordinator/compat/xla/xla_adapter.h"
#include "coordinator/http/coordinator_pages.h"
#include "coordinator/http/lighthouse_pages.h"
#include "coordinator/server/native_methods.h"
#include "net/socket.h"
#include "protocol/store/options.h"
#include "rpc/grpc/service.h"

namespace muster {
namespace {

Port::Options PortOptions(const ServerOptions& options, absl::Duration silence) {
  // torchft's clients have no call open between their heartbeats.
  const absl::Duration between_calls =
      options.lighthouse ? options.lighthouse->heartbeat_timeout : absl::ZeroDuration();
  return {.open_to_all = !options.token.empty() && !options.allow_only,
          .allow = options.allow,
          // An XLA client sends a value in one message. The other methods have lower limits.
          .max_message_bytes = store::kMaxBatchBytes,
          .allowed_silence = std::max(silence, between_calls),
          .longest_idle = std::max(absl::Minutes(1), between_calls),
          .tls = options.tls};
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
                            const ServerOptions& options) {
  // For the protocols that can carry neither a token nor TLS. Where there is none, the port has
  // decided.
  const auto admits = [open = options.token.empty() && !options.tls, allow = options.allow](
                          const SocketAddress& peer) { return open || InRanges(allow, peer); };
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
  services.rpc.push_back(NativeService(quorum_service, store_service, options, report));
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

absl::StatusOr<std::unique_ptr<Port>> OpenPort(ServerOptions& options, Port::Services services,
                                               absl::Duration silence) {
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ListenerOf(options));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
  const bool certified = options.tls && !options.tls->client_authority.empty();
  if (!bound.is_loopback() && options.token.empty() && options.allow.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "anyone who can reach %s could join the job%s; set MUSTER_TOKEN, or name the ranges to "
        "admit with --allow",
        options.bind.ToString(), certified ? "'s links, which TLS does not cover" : ""));
  }
  options.bind.port = bound.host_port().port;
  return Port::Open(std::move(listener), PortOptions(options, silence), std::move(services));
}

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(Options options) {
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
  Port::Services services =
      MakeServices(*coordinator->quorum_service_, *coordinator->store_service_, options.server);
  MUSTER_ASSIGN_OR_RETURN(coordinator->port_,
                          OpenPort(options.server, std::move(services), silence));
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
