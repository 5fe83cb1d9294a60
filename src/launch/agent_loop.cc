// The part of Runner that deals with this host's processes, signals and output.

#include "launch/agent_loop.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <span>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "launch/process/process_tree.h"
#include "launch/worker_variables.h"

namespace muster::launch {
namespace {

// After a signal, how long a reader that has stalled may delay the exit.
constexpr absl::Duration kTimeToFlush = absl::Seconds(2);

}  // namespace

Runner::Runner(RunOptions options, Site site, SignalReader signals, UniqueFd wake,
               std::unique_ptr<Family> family, Programs programs)
    : options_(std::move(options)),
      site_(std::move(site)),
      signals_(std::move(signals)),
      wake_(std::move(wake)),
      family_(std::move(family)),
      programs_(std::move(programs)),
      console_(wake_.get()),
      relay_(options_.workers, console_, std::bind_front(&Runner::CopyToLog, this)),
      starts_(options_.workers),
      replica_ports_(options_.replicas()) {
  if (!options_.log_dir.empty()) logs_.emplace();
}

int Runner::Run() {
  absl::Status error = Enrol();
  const absl::StatusOr<int> outcome = error.ok() ? RunAttempts() : std::move(error);
  int status = outcome.value_or(absl::IsInvalidArgument(outcome.status()) ? 2 : 1);
  if (!outcome.ok() && interrupted_by_ != 0) {
    status = 128 + interrupted_by_;
  } else if (!outcome.ok()) {
    Log(LogError, std::string(outcome.status().message()));
    if (options_.restart_all)
      Report(fleet::Stage::kGaveUp, std::string(outcome.status().message()));
  }
  family_.reset();
  liaison_->Leave({.vacates = interrupted_by_ != 0 || !outcome.ok()});
  const std::string summary = last_line_;
  Linger(status);
  if (outcome.ok() && last_line_ != summary) Log(LogInfo, summary);
  liaison_.reset();
  keeper_.reset();
  logs_.reset();
  return Flush(status);
}

void Runner::Supervise(Supervisor& supervisor) {
  last_turn_ = Now();
  FollowCoordinator(supervisor, {.job = liaison_->job()});
  for (absl::Time wake_at = supervisor.Tick(); !supervisor.done(); wake_at = supervisor.Tick()) {
    // Waking often is what shows that this process was itself suspended.
    Wait(std::min({wake_at, family_->wake_at(), Now() + options_.quorum.heartbeat_timeout / 4}));
    HandleSignals(supervisor);
    HandleChanges(supervisor);
    HandleOutputError(supervisor);
  }
  console_.ShowStatus("");
}

absl::StatusOr<LaunchId> Runner::Start(ReplicaId rank) {
  const LaunchId launch{RandomId()};
  WorkerStart start = {rank,
                       starts_[options_.LocalRank(rank)]++,
                       master_,
                       console_.is_terminal(),
                       programs_.address(),
                       folder_.default_path()};
  if (options_.restart_all) start.restarts = attempt_;
  if (options_.ranks_per_replica > 1) {
    ReservedPort& port = replica_ports_[options_.ReplicaOf(rank)];
    if (Raw(rank) % options_.ranks_per_replica == 0) {
      // The last start's port is still held here, so the new one differs from it.
      MUSTER_ASSIGN_OR_RETURN(port, ReservedPort::Take());
    }
    start.master = {"127.0.0.1", port.number};
  }
  SpawnOptions spawn = {options_.command, WorkerVariables(options_, site_, start)};
  if (site_.is_private) spawn.variables["MUSTER_TLS_CA"] = "";
  MUSTER_ASSIGN_OR_RETURN(Child child, family_->Start(Local(rank), launch, std::move(spawn)));
  programs_.Expect(Local(rank), launch);
  relay_.Attach(Local(rank), launch, std::move(child.out), std::move(child.err));
  const std::string line = absl::StrFormat("started rank %d as process %d", Raw(rank), child.pid);
  CopyToLog(
      Local(rank),
      absl::StrFormat("%s muster: %s\n",
                      absl::FormatTime("%FT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone()), line));
  Log(LogDebug, line);
  return launch;
}

void Runner::StopProgram(ReplicaId rank, int signal) {
  // That one asks for a core, and not for an orderly end.
  if (signal == SIGQUIT || !programs_.Signal(Local(rank), signal, /*stops=*/true))
    Signal(rank, signal);
}

bool Runner::SignalHandlers(ReplicaId rank, int signal) {
  const bool told = signal == SIGUSR1 && programs_.Signal(Local(rank), signal, /*stops=*/false);
  bool any = told;
  for (const pid_t pid : family_->ProcessesOf(Local(rank))) {
    if ((told && pid == programs_.PidOf(Local(rank))) || !HasHandler(pid, signal)) continue;
    const rlimit no_core = {};
    if (signal == SIGABRT) prlimit(pid, RLIMIT_CORE, &no_core, nullptr);
    any |= kill(pid, signal) == 0;
  }
  return any;
}

void Runner::CopyToLog(ReplicaId local_rank, const std::string& lines) {
  if (!logs_) return;
  logs_->Append(
      absl::StrFormat("%s/rank-%d.log", options_.log_dir, options_.first_rank() + Raw(local_rank)),
      lines);
}

void Runner::ConfirmExit(ReplicaId rank, LaunchId launch, bool restarting) {
  const bool vacates = restarting_all_ || (interrupted_by_ != 0 && !site_.is_private);
  liaison_->ConfirmExit({rank, launch, restarting, vacates});
}

void Runner::Wait(absl::Time deadline) {
  entries_ = {{.fd = signals_.fd(), .events = POLLIN},
              {.fd = wake_.get(), .events = POLLIN},
              {.fd = family_ ? programs_.fd() : -1, .events = POLLIN}};
  const std::size_t own = entries_.size();
  relay_.AddPollEntries(entries_);
  poll(entries_.data(), entries_.size(), PollTimeout(deadline));
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  relay_.Pump(std::span(entries_).subspan(own));
  if (family_) programs_.Pump(*family_, folder_);
}

void Runner::HandleSignals(Supervisor& supervisor) {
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
void Runner::HandleChanges(Supervisor& supervisor) {
  std::vector<Family::Change> changes = family_->Reap();
  if (!changes.empty()) {
    programs_.Pump(*family_, folder_);
    liaison_->CatchUp();
  }
  const Liaison::Mail mail = liaison_->TakeMail();
  const absl::Time now = Now();
  if (now - std::exchange(last_turn_, now) > options_.quorum.heartbeat_timeout / 2 ||
      mail.returned) {
    supervisor.OnTimeLost();
  }
  for (const auto& [time, event] : mail.events) supervisor.OnEvent(time, event);
  FollowCoordinator(supervisor, mail);
  for (Family::Change& change : changes) {
    const ReplicaId rank{options_.first_rank() + Raw(change.rank)};
    if (change.kind == Family::Change::Kind::kExited) {
      change.exit.last_output = relay_.Detach(change.rank);
      programs_.Amend(change.rank, change.exit);
      supervisor.OnExit(rank, change.exit);
    } else if (change.kind == Family::Change::Kind::kOrphaned) {
      if (programs_.PidOf(change.rank) != 0) supervisor.OnOrphaned(rank);
    } else if (change.kind == Family::Change::Kind::kStopped) {
      supervisor.OnStopped(rank);
    } else {
      supervisor.OnContinued(rank);
    }
  }
}

// A closed pipe ends the job, as it would end the program alone. A full disk does not.
void Runner::HandleOutputError(Supervisor& supervisor) {
  if (NoteOutputError() && out_error_ == EPIPE) supervisor.Interrupt(SIGPIPE, SIGTERM);
}

// True the first time that there is one.
bool Runner::NoteOutputError() {
  if (out_error_ != 0) return false;
  out_error_ = console_.out_error();
  if (out_error_ == 0) return false;
  Log(LogError, std::string(ErrnoError("cannot write to stdout", out_error_).message()));
  return true;
}

// Waits for the output to be read, and returns the final exit status.
int Runner::Flush(int status) {
  absl::Time deadline = interrupted_by_ != 0 ? Now() + kTimeToFlush : absl::InfiniteFuture();
  while (!console_.idle() || NoteOutputError()) {
    // A thread that is stuck in write(2) cannot be joined.
    if (Now() >= deadline) std::_Exit(status);
    Wait(deadline);
    while (const std::optional<int> signal = signals_.Next()) {
      if (*signal == SIGTSTP) kill(getpid(), SIGSTOP);
      if (!EndsTheJob(*signal)) continue;
      if (interrupted_by_ == 0) status = 128 + *signal;
      deadline = Now();
    }
  }
  if (status != 0 || out_error_ == 0) return status;
  return out_error_ == EPIPE ? 128 + SIGPIPE : 1;
}

}  // namespace muster::launch
