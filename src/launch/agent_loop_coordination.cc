// What the AgentLoop settles with the coordinator: the start, restarts of all nodes, and the end.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/wait.h"
#include "coordinator/http/access.h"
#include "launch/agent_loop.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "rpc/client/probe.h"
#include "worker/bootstrap/hosting.h"

namespace muster::launch {
namespace {

using agents::Stage;

// A wait that is shorter, as for a restart of the coordinator, is not worth a line.
constexpr absl::Duration kQuietWait = absl::Seconds(5);
constexpr absl::Duration kLookInterval = absl::Milliseconds(100);
constexpr absl::Duration kProbeTimeout = absl::Seconds(1);
// For nodes that have not come yet, when this one has failed.
constexpr absl::Duration kShortLinger = absl::Seconds(10);

// The flags that this node was given, and that the coordinator's overrule.
bool Disagree(const QuorumOptions& own, const QuorumOptions& rules) {
  const auto differs = [&](auto field) {
    return own.*field != QuorumOptions().*field && own.*field != rules.*field;
  };
  return differs(&QuorumOptions::min_replicas) || differs(&QuorumOptions::max_replicas) ||
         differs(&QuorumOptions::shrink_only) || differs(&QuorumOptions::join_timeout) ||
         differs(&QuorumOptions::heartbeat_timeout) || differs(&QuorumOptions::step_timeout) ||
         differs(&QuorumOptions::rollback_after);
}

absl::Status GaveUp(absl::Duration timeout, const std::string& reason) {
  return absl::DeadlineExceededError(
      absl::StrFormat("gave up after %s (--start-timeout) of %s", HumanDuration(timeout), reason));
}

}  // namespace

absl::Status AgentLoop::Connect(CoordinatorDaemon::Options daemon_options) {
  for (const std::string& warning : placement_.warnings) Log(LogWarning, warning);
  const bool elected = !daemon_options.etcd.members.empty();
  if (placement_.listener.valid())
    MUSTER_RETURN_IF_ERROR(StartCoordinator(std::move(daemon_options)));
  client_.emplace(
      agents::AgentRegistration{placement_.node, placement_.nodes, Incarnation{RandomId()},
                                OwnHostName(), placement_.job_id, options_.workers,
                                options_.ranks_per_replica, options_.restart_all},
      options_.quorum.heartbeat_timeout, wake_.get());
  if (daemon_ && !elected) {
    client_->Attach(daemon_->leading()->quorum_service());
  } else {
    client_->Dial(placement_.coordinators, {placement_.token, placement_.job});
    listing_.emplace(LocalJob{placement_.coordinators, placement_.token}, std::nullopt);
  }
  return absl::OkStatus();
}

absl::Status AgentLoop::StartCoordinator(CoordinatorDaemon::Options daemon_options) {
  ServerOptions& server = daemon_options.coordinator.server;
  server.bind = {};
  server.token = placement_.token;
  server.owner = placement_.owner;
  server.job_by_command = placement_.job;
  if (!placement_.coordinators.empty())
    server.name = placement_.own_candidate.value_or(placement_.coordinators.front()).host;
  server.is_private = placement_.is_private;
  QuorumOptions& quorum = daemon_options.coordinator.quorum_service.quorum = options_.quorum;
  quorum.expected_replicas = placement_.nodes * options_.workers;
  // Recoverable, since a worker that is restarted has to get its place back.
  daemon_options.coordinator.store_service = {
      .store = {.ranks = quorum.expected_replicas, .recoverable = true},
      .heartbeat_timeout = quorum.heartbeat_timeout};
  daemon_options.coordinator.quorum_service.in_first_agent = !placement_.own_candidate;
  if (placement_.own_candidate) daemon_options.address = placement_.own_candidate->ToString();
  daemon_options.on_log = [this](bool trouble, const std::string& line) {
    Log(trouble ? LogWarning : LogInfo, "this host's coordinator is " + line);
  };
  if (!placement_.coordinators.empty()) RaiseOpenFileLimit();
  const bool has_certificate = server.tls.has_value();
  MUSTER_ASSIGN_OR_RETURN(
      daemon_, CoordinatorDaemon::Start(std::move(placement_.listener), std::move(daemon_options)));
  if (placement_.coordinators.empty()) placement_.coordinators = {LocalAddressOf(*daemon_)};
  const HostPort address = placement_.own_candidate.value_or(placement_.coordinators.front());
  // A log may be open to others, so only a terminal gets the key.
  if (console_.is_terminal()) {
    const bool tls = has_certificate || !IsLoopbackHost(address.host);
    Log(LogInfo, "the dashboard is at " + DashboardLink(address, tls, placement_.token));
  } else {
    Log(placement_.is_private ? LogDebug : LogInfo,
        absl::StrFormat("`muster dashboard %s` prints the dashboard's link", address.ToString()));
  }
  return absl::OkStatus();
}

// Returns once `waiting_for` is empty. Meanwhile no worker runs.
absl::Status AgentLoop::Await(absl::Duration timeout,
                              const std::function<std::string()>& waiting_for) {
  const absl::Time began = Now();
  std::string logged;
  for (absl::Time next_log = began + kQuietWait;; Wait(Now() + kLookInterval)) {
    for (const auto& [time, event] : client_->TakeUpdates().events) {
      Log(LevelOf(event, options_.node), Describe(event));
    }
    if (const std::optional<int> signal = NextEndingSignal()) {
      if (interrupted_by_ == 0) interrupted_by_ = *signal;
      return absl::CancelledError();
    }
    const std::string reason = waiting_for();
    if (reason.empty()) return absl::OkStatus();
    MUSTER_RETURN_IF_ERROR(WithContext(
        client_->state().refusal,
        "the coordinator at " + JoinAddresses(placement_.coordinators) + " refuses this host"));
    if (daemon_) MUSTER_RETURN_IF_ERROR(daemon_->health());
    if (Now() - began >= timeout) return GaveUp(timeout, reason);
    if (Now() < next_log || std::exchange(logged, reason) == reason) continue;
    Log(LogInfo, reason);
    next_log = Now() + kQuietWait;
  }
}

absl::Status AgentLoop::Register() {
  MUSTER_RETURN_IF_ERROR(Await(options_.start_timeout, [&]() -> std::string {
    const AgentClient::State state = client_->state();
    if (state.admission && state.response.number > 0) return "";
    return absl::StrFormat("waiting for the coordinator at %s: %s",
                           JoinAddresses(placement_.coordinators), state.outage.message());
  }));
  const AgentClient::State state = client_->state();
  const agents::Admission& admission = *state.admission;
  if (Disagree(options_.quorum, admission.rules)) {
    Log(LogWarning,
        "this host's timeouts or numbers of replicas differ from the coordinator's, which are "
        "those that count");
  }
  folder_.ChooseDefault(admission.run);
  options_.quorum = admission.rules;
  options_.node = admission.node;
  options_.nodes = admission.nodes;
  attempt_ = state.response.plan.attempt;
  if (const JobStatus& job = state.response.job;
      job.finished && !job.held_below && !job.held_above) {
    Log(LogWarning,
        "the coordinator's job has already finished, so there is nothing to train; another job "
        "needs another coordinator, with its own --state-dir or --etcd-prefix");
  }
  if (options_.has_other_nodes()) {
    std::vector<ReplicaId> ranks(options_.workers);
    std::ranges::generate(ranks,
                          [next = options_.first_rank()]() mutable { return ReplicaId{next++}; });
    Log(LogInfo, absl::StrFormat("this is host %d, with %s", options_.node, HumanRanks(ranks)));
  }
  return absl::OkStatus();
}

void AgentLoop::Report(Stage stage, const std::string& reason) {
  heartbeat_ = {.attempt = attempt_,
                .stage = stage,
                .reason = reason,
                .master = OwnAddress(job_port_),
                // Each attempt's supervisor counts its replica's starts anew.
                .part = stage == Stage::kReady ? agents::ReplicaPart() : heartbeat_.part};
  client_->Report(heartbeat_);
}

void AgentLoop::ReportPart(const agents::ReplicaPart& part) {
  heartbeat_.part = part;
  heartbeat_.part.master = OwnAddress(replica_ports_[0]);
  client_->Report(heartbeat_);
}

// For the other nodes, or empty without a port. Loopback stands for the coordinator's node.
std::string AgentLoop::OwnAddress(const ReservedPort& port) const {
  if (!port.socket.valid()) return "";
  const std::optional<SocketAddress> coordinator = client_->state().coordinator;
  const auto own = coordinator ? SourceAddressToward(*coordinator) : absl::UnknownError("");
  return HostPort{own.ok() ? own->host_port().host : kLoopback, port.number}.ToString();
}

// Of some node's OwnAddress().
std::optional<HostPort> AgentLoop::ToDial(const std::string& address) const {
  absl::StatusOr<HostPort> parsed = HostPort::Parse(address);
  if (!parsed.ok()) return std::nullopt;
  const std::optional<SocketAddress> coordinator = client_->state().coordinator;
  if (IsLoopbackHost(parsed->host) && coordinator && !IsOwnAddress(*coordinator))
    parsed->host = coordinator->host_port().host;
  return *std::move(parsed);
}

absl::Status AgentLoop::AwaitStart() {
  if (options_.node == 0) {
    // The last attempt's port is still held here, so the new one differs from it.
    MUSTER_ASSIGN_OR_RETURN(job_port_, ReservedPort::Take());
  }
  Report(Stage::kReady);
  client_->CatchUp();
  AgentClient::State state;
  absl::Status verdict;
  MUSTER_RETURN_IF_ERROR(Await(options_.start_timeout, [&]() -> std::string {
    state = client_->state();
    const agents::Plan& plan = state.response.plan;
    const int before = attempt_;
    verdict = FollowRestart(plan);
    if (attempt_ != before) Report(Stage::kReady);
    if (!verdict.ok() || (plan.go && plan.attempt == attempt_)) return "";
    if (!state.outage.ok())
      return absl::StrCat("waiting for the coordinator: ", state.outage.message());
    return plan.waiting.empty() ? "waiting for the other hosts" : plan.waiting;
  }));
  MUSTER_RETURN_IF_ERROR(verdict);
  master_ = ToDial(state.response.plan.master);
  return absl::OkStatus();
}

absl::StatusOr<int> AgentLoop::RunAttempts() {
  RunSummary summary;
  while (true) {
    MUSTER_RETURN_IF_ERROR(AwaitStart());
    restarting_all_ = false;
    Report(Stage::kRunning);
    Supervisor supervisor(options_, *this, summary);
    Supervise(supervisor);
    summary = supervisor.summary();
    if (options_.restart_all && interrupted_by_ == 0 && out_error_ != EPIPE &&
        supervisor.error().ok()) {
      if (!restarting_all_) MUSTER_RETURN_IF_ERROR(AwaitOtherNodes());
      if (restarting_all_) continue;
    }
    if (others_depend_on_it() && !supervisor.error().ok()) {
      Report(Stage::kGaveUp, std::string(supervisor.error().message()));
    }
    if (!options_.restart_all && interrupted_by_ == 0 && supervisor.error().ok()) AwaitResult();
    children_.reset();
    JobFolder::Ending ending = supervisor.Conclude(folder_.CheckNoLaterStage(Status().stage));
    if (ending == JobFolder::Ending::kClean && !HaveAllNodesEndedCleanly()) {
      ending = JobFolder::Ending::kFinished;
    }
    const JobStatus job = Status();
    const bool goes_on = !job.finished && supervisor.error().ok() && interrupted_by_ == 0;
    const std::string state = folder_.Close(ending);
    return supervisor.Finish(goes_on ? "" : state);
  }
}

// The workers may have finished with a restarted coordinator before this process has dialled it.
void AgentLoop::AwaitResult() {
  if (Status().finished) return;
  Await(kQuietWait, [&]() -> std::string {
    return client_->state().outage.ok() ? "" : "waiting for the coordinator";
  }).IgnoreError();
  client_->CatchUp();
}

// A worker of another node may yet fail, and come back for the final checkpoint.
bool AgentLoop::HaveAllNodesEndedCleanly() {
  if (!options_.has_other_nodes() || options_.restart_all || !folder_.uses_default()) return true;
  Report(Stage::kDone);
  agents::Plan plan;
  const auto waiting_for = [&]() -> std::string {
    const AgentClient::State state = client_->state();
    plan = state.response.plan;
    const bool lost = !state.outage.ok() && Now() - state.lost_at >= kQuietWait;
    return plan.done || lost ? "" : "waiting for the other hosts' workers to end";
  };
  return Await(absl::InfiniteDuration(), waiting_for).ok() && plan.clean;
}

// This node's workers have succeeded, but must run again if another's fails.
absl::Status AgentLoop::AwaitOtherNodes() {
  Report(Stage::kDone);
  absl::Status verdict;
  MUSTER_RETURN_IF_ERROR(Await(absl::InfiniteDuration(), [&]() -> std::string {
    const AgentClient::State state = client_->state();
    verdict = FollowRestart(state.response.plan);
    if (!state.outage.ok() && Now() - state.lost_at >= options_.start_timeout) {
      verdict.Update(WithContext(
          state.outage,
          "it is not known how the other hosts ended, as the coordinator is out of reach"));
    }
    if (state.response.plan.done) verdict = absl::OkStatus();
    const bool over = state.response.plan.done || !verdict.ok() || restarting_all_;
    return over ? "" : "waiting for the other hosts' workers to end";
  }));
  return verdict;
}

absl::Status AgentLoop::BeginRestart(int attempt, const std::string& reason) {
  const int most = options_.max_restarts.value_or(RunOptions::kDefaultRestartsOfAll);
  if (attempt > most) {
    return absl::AbortedError(
        absl::StrFormat("the job has no restarts left (--max-restarts is %d)", most));
  }
  attempt_ = attempt;
  restarting_all_ = true;
  Log(LogWarning, Describe(event::Restarting{attempt, reason}));
  Report(Stage::kStopping, reason);
  return absl::OkStatus();
}

// Takes up another node's restart. An error ends the job.
absl::Status AgentLoop::FollowRestart(const agents::Plan& plan) {
  if (!plan.failure.ok() || plan.attempt <= attempt_) return plan.failure;
  const absl::Status limit = BeginRestart(plan.attempt, plan.reason);
  return limit.ok() ? limit
                    : absl::AbortedError(absl::StrCat(plan.reason, ", and ", limit.message()));
}

void AgentLoop::FollowCoordinator(Supervisor& supervisor, const AgentClient::Updates& updates) {
  WatchCoordinator();
  const AgentClient::State state = client_->state();
  if (!state.refusal.ok())
    return supervisor.StopAll(WithContext(state.refusal, "the coordinator refuses this host"));
  if (const absl::Status overdue = CheckTimeouts(supervisor, state); !overdue.ok()) {
    return supervisor.StopAll(overdue);
  }
  replica_plan_ = state.response.replica;
  supervisor.OnPlan(state.outage.ok() ? std::optional(replica_plan_) : std::nullopt);
  if (!updates.job) return;
  // One in this process loses no event.
  if (state.coordinator) supervisor.OnStatus(*updates.job);
  for (const ReplicaId rank : state.response.drained) supervisor.Drain(rank);
  const absl::Status verdict = FollowRestart(state.response.plan);
  if (!verdict.ok() || restarting_all_) supervisor.StopAll(verdict);
}

// Workers that are still training need neither the coordinator nor a node that never came.
absl::Status AgentLoop::CheckTimeouts(const Supervisor& supervisor,
                                      const AgentClient::State& state) {
  const absl::Time since = Now() - options_.start_timeout;
  if (!state.outage.ok() && state.lost_at <= since && supervisor.needs_coordinator()) {
    return GaveUp(options_.start_timeout,
                  absl::StrCat("waiting for the coordinator, whose job may have ended: ",
                               state.outage.message()));
  }
  const std::string& waiting = state.response.plan.waiting;
  const bool overdue = began_ <= since && !waiting.empty() && !options_.restart_all &&
                       supervisor.awaits_first_quorum();
  return overdue ? GaveUp(options_.start_timeout, waiting) : absl::OkStatus();
}

void AgentLoop::WatchCoordinator() {
  if (daemon_ && !daemon_failed_) {
    const absl::Status health = daemon_->health();
    daemon_failed_ = !health.ok();
    if (daemon_failed_)
      Log(LogError, absl::StrCat("this host's coordinator has stopped: ", health.message()));
  }
  const AgentClient::State state = client_->state();
  const bool out = !state.outage.ok() && Now() - state.lost_at >= kQuietWait;
  if (std::exchange(outage_logged_, out) == out) return;
  Log(out ? LogWarning : LogInfo,
      out ? absl::StrCat("the coordinator is out of reach, so no failure can be mended: ",
                         state.outage.message())
          : "the coordinator is back");
}

// The other nodes need this one's coordinator to finish.
void AgentLoop::Linger(int status) {
  if (!daemon_ || placement_.is_private) return;
  const bool interrupted = interrupted_by_ != 0;
  // Standbys that were stopped or drained with this node have gone by then.
  absl::Time next_probe = Now() + options_.grace_period;
  const auto has_successor = [&] {
    if (!placement_.own_candidate || Now() < next_probe) return false;
    next_probe = Now() + kQuietWait;
    return std::ranges::any_of(placement_.coordinators, [](const HostPort& address) {
      return StandsBy(address, kProbeTimeout);
    });
  };
  const absl::Time expected_until = Now() + (status == 0 ? options_.start_timeout : kShortLinger);
  const auto dependants = [&]() -> std::string {
    const std::shared_ptr<CoordinatorServer> leading = daemon_->leading();
    if (!leading) return "";
    const bool to_come = !interrupted && Now() < expected_until && !placement_.own_candidate;
    const std::vector<int> nodes = leading->quorum_service().Dependents(to_come);
    if (nodes.empty() || has_successor()) return "";
    return "keeping the coordinator up for " + agents::HumanHosts(nodes);
  };
  if (Await(interrupted ? options_.grace_period : absl::InfiniteDuration(), dependants).ok())
    return;
  if (const std::string left = dependants(); !left.empty()) Log(LogWarning, "no longer " + left);
}

}  // namespace muster::launch
