#include "coordinator/server/server.h"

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

Port::Options PortOptions(const Server::Options& options, absl::Duration silence) {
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

Port::Services MakeServices(QuorumService& quorum_service, StoreService* store_service,
                            const Server::Options& options) {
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
  const auto report = [&quorum_service, store_service, standalone = options.standalone,
                       torchft = lighthouse.get()] {
    status::Report whole = quorum_service.report();
    whole.standalone = standalone;
    if (store_service != nullptr) whole.store = store_service->summary();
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
  if (store_service != nullptr) services.rpc.push_back(MakeXlaAdapter(*store_service, admits));
  if (lighthouse) services.rpc.push_back(lighthouse);
  return services;
}

absl::StatusOr<UniqueFd> ListenerOf(const Server::Options& options) {
  if (options.listener < 0) return ListenTcp(options.bind);
  UniqueFd copy(fcntl(options.listener, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return ErrnoError("cannot listen on " + options.bind.ToString());
  return copy;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Open(const Options& options, absl::Duration silence,
                                                     Port::Services services) {
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ListenerOf(options));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
  const bool certified = options.tls && !options.tls->client_authority.empty();
  if (!bound.is_loopback() && options.token.empty() && options.allow.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "anyone who can reach %s could join the job%s; set MUSTER_TOKEN, or name the ranges to "
        "admit with --allow",
        options.bind.ToString(), certified ? "'s links, which TLS does not cover" : ""));
  }
  MUSTER_ASSIGN_OR_RETURN(
      std::unique_ptr<Port> port,
      Port::Open(std::move(listener), PortOptions(options, silence), std::move(services)));
  return std::unique_ptr<Server>(
      new Server({options.bind.host, bound.host_port().port}, std::move(port)));
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(QuorumService& quorum_service,
                                                      const Options& options,
                                                      StoreService* store_service) {
  absl::Duration silence = quorum_service.heartbeat_timeout();
  if (store_service != nullptr) {
    silence = std::max({silence, store_service->options().heartbeat_timeout,
                        store_service->options().xla_heartbeat_timeout});
  }
  return Open(options, silence, MakeServices(quorum_service, store_service, options));
}

absl::StatusOr<std::unique_ptr<Server>> Server::StartStandby(
    const Options& options, const std::function<std::string()>& why) {
  return Open(options, absl::ZeroDuration(),
              {{StandbyService(options)}, StandbyPages(options, why)});
}

absl::StatusOr<std::unique_ptr<Server>> Server::StartRefusing(const Options& options,
                                                              const std::string& why) {
  const auto rpc = std::make_shared<RpcService>();
  rpc->AddMethod(
      {.admit = [why](ServerCall& /*call*/) { return absl::PermissionDeniedError(why); }});
  return Open(options, absl::ZeroDuration(), {{rpc}, StandbyPages(options, [why] { return why; })});
}

}  // namespace muster
