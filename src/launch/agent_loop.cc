#include "launch/agent_loop.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <span>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/process_tree.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/wait.h"
#include "coordinator/http/access.h"
#include "launch/worker_variables.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "rpc/client/probe.h"
#include "worker/bootstrap/hosting.h"

namespace muster::launch {
namespace {

using agents::Stage;

// After a signal, how long a reader that has stalled may delay the exit.
constexpr absl::Duration kTimeToFlush = absl::Seconds(2);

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

bool Restarts(const RunOptions& options) {
  return options.max_restarts != 0 && !options.quorum.shrink_only;
}

absl::Status GaveUp(absl::Duration timeout, const std::string& reason) {
  return absl::DeadlineExceededError(
      absl::StrFormat("gave up after %s (--start-timeout) of %s", HumanDuration(timeout), reason));
}

}  // namespace

AgentLoop::AgentLoop(RunOptions options, NodePlacement placement, SignalReader signals,
                     UniqueFd wake, std::unique_ptr<ChildProcesses> children, Programs programs)
    : options_(std::move(options)),
      placement_(std::move(placement)),
      signals_(std::move(signals)),
      wake_(std::move(wake)),
      children_(std::move(children)),
      programs_(std::move(programs)),
      console_(wake_.get()),
      forwarder_(options_.workers, console_, std::bind_front(&AgentLoop::CopyToLog, this)),
      standbys_({.command = Restarts(options_) && options_.standby ? options_.command
                                                                   : std::vector<std::string>(),
                 .workers = options_.workers,
                 .variables =
                     [this](ReplicaId rank) {
                       return VariablesOf(ReplicaId{options_.first_rank() + Raw(rank)},
                                          attempt_ + 1);
                     },
                 .log = std::bind_front(&AgentLoop::Log, this)}),
      starts_(options_.workers),
      replica_ports_(options_.replicas()) {
  if (!options_.log_dir.empty()) logs_.emplace();
}

int AgentLoop::Run() {
  absl::Status error = Register();
  const absl::StatusOr<int> outcome = error.ok() ? RunAttempts() : std::move(error);
  int status = outcome.value_or(absl::IsInvalidArgument(outcome.status()) ? 2 : 1);
  if (!outcome.ok() && interrupted_by_ != 0) {
    status = 128 + interrupted_by_;
  } else if (!outcome.ok()) {
    Log(LogError, std::string(outcome.status().message()));
    if (options_.restart_all) Report(Stage::kGaveUp, std::string(outcome.status().message()));
  }
  children_.reset();
  client_->Leave({.vacates = interrupted_by_ != 0 || !outcome.ok()});
  const std::string summary = last_line_;
  Linger(status);
  if (outcome.ok() && last_line_ != summary) Log(LogInfo, summary);
  client_.reset();
  daemon_.reset();
  logs_.reset();
  return Flush(status);
}

void AgentLoop::Supervise(Supervisor& supervisor) {
  FailureDetector pauses(options_.quorum.heartbeat_timeout);
  pauses.NoteRunning(Now());
  FollowCoordinator(supervisor, {.job = client_->job()});
  for (absl::Time wake_at = supervisor.Tick(); !supervisor.done(); wake_at = supervisor.Tick()) {
    // Waking often is what shows that this process was itself suspended.
    const bool may_restart = interrupted_by_ == 0 && !restarting_all_ && supervisor.error().ok();
    if (may_restart) wake_at = std::min(wake_at, standbys_.Tick(Now(), *children_));
    Wait(std::min({wake_at, children_->wake_at(), Now() + pauses.check_interval()}));
    HandleSignals(supervisor);
    HandleChanges(supervisor, pauses);
    // A closed pipe ends the job, as it would end the program alone. A full disk does not.
    if (NoteOutputError() && out_error_ == EPIPE) supervisor.Interrupt(SIGPIPE, SIGTERM);
  }
  console_.ShowStatus("");
}

Standbys::Variables AgentLoop::VariablesOf(ReplicaId rank, int attempt) const {
  WorkerStart start = {rank,
                       options_.restart_all ? attempt : starts_[options_.LocalRank(rank)],
                       master_,
                       console_.is_terminal(),
                       programs_.address(),
                       folder_.default_path()};
  if (options_.ranks_per_replica > 1)
    start.master = {kLoopback, replica_ports_[options_.ReplicaOf(rank)].number};
  Standbys::Variables variables = WorkerVariables(options_, placement_, start);
  if (placement_.is_private) variables["MUSTER_TLS_CA"] = "";
  return variables;
}

absl::StatusOr<LaunchId> AgentLoop::Start(ReplicaId rank) {
  if (options_.ranks_per_replica > 1 && Raw(rank) % options_.ranks_per_replica == 0) {
    // The last start's port is still held here, so the new one differs from it.
    MUSTER_ASSIGN_OR_RETURN(replica_ports_[options_.ReplicaOf(rank)], ReservedPort::Take());
  }
  SpawnOptions spawn = {options_.command, VariablesOf(rank, attempt_)};
  ++starts_[options_.LocalRank(rank)];
  std::optional<Standbys::Started> warm = standbys_.Take(Now(), Local(rank), spawn.variables);
  const LaunchId launch = warm ? warm->launch : LaunchId{RandomId()};
  if (warm) children_->Adopt(Local(rank), launch, warm->child.pid);
  MUSTER_ASSIGN_OR_RETURN(
      Child child,
      warm ? std::move(warm->child) : children_->Start(Local(rank), launch, std::move(spawn)));
  if (LimitsThreads(options_) && !std::exchange(told_of_threads_, true)) {
    Log(LogInfo, "each worker gets OMP_NUM_THREADS=1; set that variable for more threads");
  }
  programs_.Expect(Local(rank), launch);
  forwarder_.Attach(Local(rank), launch, std::move(child.out), std::move(child.err),
                    options_.tag_output ? absl::StrFormat("[rank %d] ", Raw(rank)) : "");
  const std::string line = absl::StrFormat("started rank %d as process %d%s", Raw(rank), child.pid,
                                           warm ? ", which stood by" : "");
  CopyToLog(
      Local(rank),
      absl::StrFormat("%s muster: %s\n",
                      absl::FormatTime("%FT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()), line));
  Log(LogDebug, line);
  return launch;
}

void AgentLoop::StopProgram(ReplicaId rank, int signal) {
  // That one asks for a core, and not for an orderly end.
  if (signal == SIGQUIT || !programs_.Signal(Local(rank), signal, /*stops=*/true))
    Signal(rank, signal);
}

bool AgentLoop::SignalHandlers(ReplicaId rank, int signal) {
  const bool told = signal == SIGUSR1 && programs_.Signal(Local(rank), signal, /*stops=*/false);
  bool any = told;
  for (const pid_t pid : children_->ProcessesOf(Local(rank))) {
    if ((told && pid == programs_.PidOf(Local(rank))) || !HasHandler(pid, signal)) continue;
    const rlimit no_core = {};
    if (signal == SIGABRT) prlimit(pid, RLIMIT_CORE, &no_core, nullptr);
    any |= kill(pid, signal) == 0;
  }
  return any;
}

void AgentLoop::CopyToLog(ReplicaId local_rank, const std::string& lines) {
  if (!logs_) return;
  logs_->Append(
      absl::StrFormat("%s/rank-%d.log", options_.log_dir, options_.first_rank() + Raw(local_rank)),
      lines);
}

void AgentLoop::ConfirmExit(ReplicaId rank, LaunchId launch, bool restarting) {
  const bool vacates = restarting_all_ || (interrupted_by_ != 0 && !placement_.is_private);
  client_->ConfirmExit({rank, launch, restarting, vacates});
}

void AgentLoop::Wait(absl::Time deadline) {
  std::vector<pollfd> entries = {{.fd = signals_.fd(), .events = POLLIN},
                                 {.fd = wake_.get(), .events = POLLIN},
                                 {.fd = children_ ? programs_.fd() : -1, .events = POLLIN}};
  const std::size_t own = entries.size();
  forwarder_.AddPollEntries(entries);
  WaitReadyUninterruptibly(entries, deadline);
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  forwarder_.Pump(std::span(entries).subspan(own));
  if (children_) programs_.Pump(*children_, folder_);
}

void AgentLoop::HandleSignals(Supervisor& supervisor) {
  while (const std::optional<int> signal = signals_.Next()) {
    if (EndsTheJob(*signal)) {
      if (interrupted_by_ == 0) interrupted_by_ = *signal;
      supervisor.Interrupt(*signal, *signal);
    } else if (*signal == SIGTSTP) {
      // The terminal's Ctrl-Z reaches this group alone.
      supervisor.SuspendWorkers();
      kill(getpid(), SIGSTOP);
      supervisor.ResumeWorkers();
    } else if (*signal != SIGCHLD) {
      supervisor.Forward(*signal);
    }
  }
}

// Events go first: what a worker told the coordinator happened before its exit.
void AgentLoop::HandleChanges(Supervisor& supervisor, FailureDetector& pauses) {
  std::vector<ChildProcesses::Change> changes = children_->Reap();
  if (!changes.empty()) {
    programs_.Pump(*children_, folder_);
    client_->CatchUp();
  }
  const AgentClient::Updates updates = client_->TakeUpdates();
  if (pauses.NoteRunning(Now()) > absl::ZeroDuration() || updates.returned) supervisor.OnTimeLost();
  if (!programs_.refusal().ok()) supervisor.StopAll(programs_.refusal());
  for (const auto& [time, event] : updates.events) supervisor.OnEvent(time, event);
  FollowCoordinator(supervisor, updates);
  for (ChildProcesses::Change& change : changes) {
    const ReplicaId rank{options_.first_rank() + Raw(change.rank)};
    if (change.kind == ChildProcesses::Change::Kind::kExited) {
      change.exit.last_output = forwarder_.Detach(change.rank);
      programs_.Amend(change.rank, change.exit);
      supervisor.OnExit(rank, change.exit);
    } else if (change.kind == ChildProcesses::Change::Kind::kOrphaned) {
      if (programs_.PidOf(change.rank) != 0) supervisor.OnOrphaned(rank);
    } else if (change.kind == ChildProcesses::Change::Kind::kStopped) {
      supervisor.OnStopped(rank);
    } else {
      supervisor.OnContinued(rank);
    }
  }
}

// While no worker runs.
std::optional<int> AgentLoop::NextEndingSignal() {
  std::optional<int> signal;
  while ((signal = signals_.Next()) && !EndsTheJob(*signal)) {
    if (*signal == SIGTSTP) kill(getpid(), SIGSTOP);
  }
  return signal;
}

// True the first time that there is one.
bool AgentLoop::NoteOutputError() {
  if (out_error_ != 0) return false;
  out_error_ = console_.out_error();
  if (out_error_ == 0) return false;
  Log(LogError, std::string(ErrnoError("cannot write to stdout", out_error_).message()));
  return true;
}

// Waits for the output to be read, and returns the final exit status.
int AgentLoop::Flush(int status) {
  absl::Time deadline = interrupted_by_ != 0 ? Now() + kTimeToFlush : absl::InfiniteFuture();
  while (!console_.idle() || NoteOutputError()) {
    // A thread that is stuck in write(2) cannot be joined.
    if (Now() >= deadline) std::_Exit(status);
    Wait(deadline);
    while (const std::optional<int> signal = NextEndingSignal()) {
      if (interrupted_by_ == 0) status = 128 + *signal;
      deadline = Now();
    }
  }
  if (status != 0 || out_error_ == 0) return status;
  return out_error_ == EPIPE ? 128 + SIGPIPE : 1;
}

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
  agents::AgentHeartbeat heartbeat = {.attempt = attempt_, .stage = stage, .reason = reason};
  if (job_port_.socket.valid()) {
    // Loopback stands for the coordinator's node.
    const std::optional<SocketAddress> coordinator = client_->state().coordinator;
    const auto own = coordinator ? SourceAddressToward(*coordinator) : absl::UnknownError("");
    heartbeat.master =
        HostPort{own.ok() ? own->host_port().host : kLoopback, job_port_.number}.ToString();
  }
  client_->Report(std::move(heartbeat));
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
  master_.reset();
  if (const absl::StatusOr<HostPort> master = HostPort::Parse(state.response.plan.master);
      master.ok()) {
    master_ = *master;
    if (IsLoopbackHost(master->host) && state.coordinator && !IsOwnAddress(*state.coordinator)) {
      master_->host = state.coordinator->host_port().host;
    }
  }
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
    if (options_.restart_all && !supervisor.error().ok()) {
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
