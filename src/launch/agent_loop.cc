#include "launch/agent_loop.h"

#include <sys/eventfd.h>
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
#include "launch/worker_variables.h"
#include "net/socket.h"
#include "worker/bootstrap/hosting.h"

namespace muster::launch {
namespace {

using agents::Stage;

// After a signal, how long a reader that has stalled may delay the exit.
constexpr absl::Duration kTimeToFlush = absl::Seconds(2);

bool Restarts(const RunOptions& options) {
  return options.max_restarts != 0 && !options.quorum.shrink_only;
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
    if (others_depend_on_it()) Report(Stage::kGaveUp, std::string(outcome.status().message()));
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
  const auto is_joining = [&](ReplicaId rank) {
    return supervisor.is_joining(ReplicaId{options_.first_rank() + Raw(rank)});
  };
  for (absl::Time wake_at = supervisor.Tick(); !supervisor.done(); wake_at = supervisor.Tick()) {
    // Waking often is what shows that this process was itself suspended.
    const bool may_restart = interrupted_by_ == 0 && !restarting_all_ && supervisor.error().ok();
    if (may_restart) wake_at = std::min(wake_at, standbys_.Tick(Now(), *children_, is_joining));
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
  if (options_.shape().spans_nodes()) {
    start.master =
        ToDial(options_.first_shard() == 0 ? OwnAddress(replica_ports_[0]) : replica_plan_.master);
    // The same on all its nodes, of which some may be new.
    if (!options_.restart_all) start.restarts = heartbeat_.part.start;
  } else if (options_.ranks_per_replica > 1) {
    start.master = {kLoopback, replica_ports_[options_.ReplicaOf(rank)].number};
  }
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
  if (!changes.empty()) programs_.Pump(*children_, folder_);
  const std::optional<std::string> shard_lost = programs_.TakeShardLoss();
  if (!changes.empty() || shard_lost) client_->CatchUp();
  const AgentClient::Updates updates = client_->TakeUpdates();
  if (pauses.NoteRunning(Now()) > absl::ZeroDuration() || updates.returned) supervisor.OnTimeLost();
  if (!programs_.refusal().ok()) supervisor.StopAll(programs_.refusal());
  for (const auto& [time, event] : updates.events) supervisor.OnEvent(time, event);
  FollowCoordinator(supervisor, updates);
  if (shard_lost) supervisor.OnShardLost(*shard_lost);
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

}  // namespace muster::launch
