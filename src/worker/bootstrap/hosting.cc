#include "worker/bootstrap/hosting.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/server/coordinator_daemon.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "worker/bootstrap/retry_deadline.h"

namespace muster {
namespace {

// A replica whose connection has closed is taken for dead after this.
constexpr absl::Duration kTimeToRedial = absl::Seconds(2);

std::atomic<int> hosted_in_this_process = 0;

void LogEvent(absl::Time /*time*/, const Event& event) {
  (IsTrouble(event) ? LogWarning : LogDebug)(Describe(event));
}

CoordinatorServer::Options OptionsFor(const BootstrapConfig& settings) {
  const int ranks = settings.placement.world_size;
  CoordinatorServer::Options wanted;
  wanted.server = {.token = settings.token, .standalone = false, .is_private = settings.is_private};
  wanted.quorum_service.quorum.expected_replicas = ranks;
  wanted.store_service.store = {.ranks = ranks,
                                .recoverable = settings.hosted.recoverable,
                                .registration_timeout = settings.timeout,
                                .shutdown_timeout = settings.hosted.shutdown_timeout};
  if (const std::optional<absl::Duration> timeout = settings.hosted.heartbeat_timeout) {
    wanted.quorum_service.quorum.heartbeat_timeout = *timeout;
    wanted.store_service.heartbeat_timeout = *timeout;
  }
  // A process that is alone learns of all trouble from its own calls.
  if (ranks == 1) {
    wanted.store_service.heartbeat_timeout = absl::Hours(24);
  } else {
    wanted.quorum_service.on_event = LogEvent;
    wanted.store_service.on_trouble = [](const std::string& line) { LogWarning(line); };
  }
  return wanted;
}

std::vector<ReplicaId> UnfinishedReplicas(const JobStatus& status, bool or_disconnected) {
  std::vector<ReplicaId> ranks;
  // The first quorum needs every rank, so it cannot form once this one is leaving.
  if (status.quorum == QuorumId{}) return ranks;
  for (const ReplicaStatus& replica : status.replicas) {
    const Activity activity = replica.activity;
    if (!replica.connected && !or_disconnected) continue;
    if (activity != Activity::kFinished && activity != Activity::kGone &&
        activity != Activity::kSilent) {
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

HostingChoice ChooseToHost(Hosting hosting, bool is_own, bool is_derived) {
  if (hosting == Hosting::kProvided) return HostingChoice::kJoin;
  if (hosting == Hosting::kHosted) return HostingChoice::kHost;
  if (is_own) return HostingChoice::kHostUnlessProvided;
  return is_derived ? HostingChoice::kWrongNode : HostingChoice::kJoin;
}

HostPort BindAddressFor(const HostPort& address, const std::optional<HostPort>& bind) {
  HostPort result = bind.value_or(HostPort());
  if (result.port == 0) result.port = address.port;
  if (result.host.empty() && IsLoopbackHost(address.host)) {
    result.host = absl::EqualsIgnoreCase(address.host, "localhost") ? kLoopback : address.host;
  }
  return result;
}

absl::StatusOr<UniqueFd> ListenAt(const HostPort& bind) {
  return bind.host.empty() ? ListenEverywhere(bind.port) : ListenTcp(bind);
}

HostPort LocalAddressOf(const CoordinatorDaemon& coordinator) {
  const auto& [host, port] = coordinator.address();
  return {host == "::" || host == "0.0.0.0" ? kLoopback : host, port};
}

absl::StatusOr<std::unique_ptr<HostedCoordinator>> HostedCoordinator::Start(
    const HostPort& bind, const std::string& job, const BootstrapConfig& settings) {
  // Each rank has a connection for its Job and one for its Replica, and links to this rank.
  RaiseOpenFileLimit(512 + (6 * static_cast<std::uint64_t>(settings.placement.world_size)));
  absl::StatusOr<UniqueFd> listener = ListenAt(bind);
  if (!listener.ok()) {
    const absl::string_view why = listener.status().message();
    return IsPortTaken(listener.status()) ? absl::AlreadyExistsError(why)
                                          : absl::FailedPreconditionError(why);
  }
  CoordinatorDaemon::Options options = {OptionsFor(settings)};
  options.coordinator.server.bind = bind;
  options.coordinator.server.job = job;
  MUSTER_ASSIGN_OR_RETURN(options.coordinator.server.tls, ReadServerTls(TlsFiles::OfThisServer()));
  options.on_log = [](bool /*trouble*/, const std::string& line) { LogWarning(line); };
  MUSTER_ASSIGN_OR_RETURN(auto daemon, CoordinatorDaemon::Start(*std::move(listener), options));
  return std::unique_ptr<HostedCoordinator>(
      new HostedCoordinator(std::move(daemon), settings.hosted.shutdown_timeout));
}

HostedCoordinator::HostedCoordinator(std::unique_ptr<CoordinatorDaemon> daemon,
                                     absl::Duration shutdown_timeout)
    : daemon_(std::move(daemon)), shutdown_timeout_(shutdown_timeout) {
  ++hosted_in_this_process;
}

bool HostedCoordinator::AnyInThisProcess() { return hosted_in_this_process > 0; }

HostedCoordinator::~HostedCoordinator() {
  --hosted_in_this_process;
  RetryDeadline retry(shutdown_timeout_);
  absl::Duration last_needed;
  while (true) {
    std::string ranks = Dependents(*daemon_->leading(), /*or_disconnected=*/false);
    if (!ranks.empty()) {
      last_needed = retry.waited();
    } else if (retry.waited() - last_needed < kTimeToRedial) {
      ranks = Dependents(*daemon_->leading(), /*or_disconnected=*/true);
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

}  // namespace muster
