#include "worker/bootstrap/hosted_coordinator.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/server/coordinator_server.h"
#include "net/socket.h"
#include "worker/bootstrap/retry_deadline.h"

namespace muster {
namespace {

// A replica whose connection has closed is taken for dead after this.
constexpr absl::Duration kTimeToRedial = absl::Seconds(2);

std::atomic<int> hosted_in_this_process = 0;

void LogEvent(absl::Time /*time*/, const Event& event) {
  (IsTrouble(event) ? LogWarning : LogDebug)(Describe(event));
}

absl::StatusOr<std::unique_ptr<CoordinatorServer>> StartOn(
    const UniqueFd& listener, const HostedCoordinator::Options& options) {
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
  CoordinatorServer::Options wanted;
  wanted.server = {.bind = {options.bind.host.empty() ? bound.host_port().host : options.bind.host},
                   .token = options.credential,
                   .standalone = false,
                   .status_token = options.status_token,
                   .listener = listener.get()};
  MUSTER_ASSIGN_OR_RETURN(wanted.server.tls, ReadServerTls(TlsFiles::OfThisServer()));
  wanted.quorum_service.quorum.expected_replicas = options.world_size;
  wanted.store_service.store = {.ranks = options.world_size,
                                .recoverable = options.terms.recoverable,
                                .registration_timeout = options.registration_timeout,
                                .shutdown_timeout = options.terms.shutdown_timeout};
  if (const std::optional<absl::Duration> timeout = options.terms.heartbeat_timeout) {
    wanted.quorum_service.quorum.heartbeat_timeout = wanted.store_service.heartbeat_timeout =
        *timeout;
  }
  // A process that is alone learns of all trouble from its own calls.
  if (options.world_size == 1) {
    wanted.store_service.heartbeat_timeout = absl::Hours(24);
  } else {
    wanted.quorum_service.on_event = LogEvent;
    wanted.store_service.on_trouble = [](const std::string& line) { LogWarning(line); };
  }
  return CoordinatorServer::Start(std::move(wanted));
}

std::vector<ReplicaId> UnfinishedReplicas(const JobStatus& status, bool or_disconnected) {
  std::vector<ReplicaId> ranks;
  // The first quorum needs every rank, so it cannot form once this one is leaving.
  if (status.quorum == QuorumId{}) return ranks;
  for (const ReplicaStatus& replica : status.replicas) {
    const std::string& activity = replica.activity;
    if (!replica.connected && !or_disconnected) continue;
    if (activity != "finished" && activity != "gone" && activity != "silent") {
      ranks.push_back(replica.replica);
    }
  }
  return ranks;
}

// Who still needs the coordinator, in words. Empty if nobody does.
std::string Dependents(const CoordinatorServer& coordinator, bool or_disconnected) {
  const std::vector<ReplicaId> ranks =
      UnfinishedReplicas(coordinator.quorum_service().status(), or_disconnected);
  if (!ranks.empty()) return HumanRanks(ranks);
  const store::Summary summary = coordinator.store_service().summary();
  if (!summary.started || !summary.failure.ok() || summary.connected == 0 || summary.ranks == 1)
    return "";
  return absl::StrFormat("%d of %d ranks", summary.connected, summary.ranks);
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostedCoordinator>> HostedCoordinator::Start(
    const Options& options) {
  // Each rank has a connection for its Job and one for its Replica, and links to this rank.
  RaiseOpenFileLimit(512 + (6 * static_cast<std::uint64_t>(options.world_size)));
  const absl::StatusOr<UniqueFd> listener =
      options.bind.host.empty() ? ListenEverywhere(options.bind.port) : ListenTcp(options.bind);
  if (!listener.ok()) {
    const absl::string_view why = listener.status().message();
    return IsPortTaken(listener.status()) ? absl::AlreadyExistsError(why)
                                          : absl::FailedPreconditionError(why);
  }
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<CoordinatorServer> coordinator,
                          StartOn(*listener, options));
  return std::unique_ptr<HostedCoordinator>(
      new HostedCoordinator(std::move(coordinator), options.terms.shutdown_timeout));
}

HostedCoordinator::HostedCoordinator(std::unique_ptr<CoordinatorServer> coordinator,
                                     absl::Duration shutdown_timeout)
    : coordinator_(std::move(coordinator)), shutdown_timeout_(shutdown_timeout) {
  ++hosted_in_this_process;
}

bool HostedCoordinator::AnyInThisProcess() { return hosted_in_this_process > 0; }

HostedCoordinator::~HostedCoordinator() {
  --hosted_in_this_process;
  RetryDeadline retry(shutdown_timeout_);
  absl::Duration last_needed;
  while (true) {
    std::string ranks = Dependents(*coordinator_, /*or_disconnected=*/false);
    if (!ranks.empty()) {
      last_needed = retry.waited();
    } else if (retry.waited() - last_needed < kTimeToRedial) {
      ranks = Dependents(*coordinator_, /*or_disconnected=*/true);
    }
    if (ranks.empty()) return;
    if (retry.ShouldReport()) {
      LogWarning(absl::StrFormat("keeping the coordinator up for %s, for at most %s more", ranks,
                                 HumanDuration(retry.left())));
    }
    if (!retry.Pause()) {
      LogWarning(absl::StrFormat(
          "stopping the coordinator after %s, although %s cannot finish without it; `muster run` "
          "and `muster serve` keep it in a process of its own",
          HumanDuration(std::min(shutdown_timeout_, retry.waited())), ranks));
      return;
    }
  }
}

const HostPort& HostedCoordinator::bound() const { return coordinator_->address(); }

HostPort HostedCoordinator::local_address() const {
  const bool everywhere = bound().host == "::" || bound().host == "0.0.0.0";
  return {everywhere ? "127.0.0.1" : bound().host, bound().port};
}

}  // namespace muster
