#include "launch/supervisor.h"

#include <algorithm>
#include <csignal>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/time.h"
#include "base/variants.h"

namespace muster::launch {
namespace {

using Phase = Worker::Phase;

// How often to look again at something that no event announces.
constexpr absl::Duration kRecheck = absl::Milliseconds(100);
// For workers to hear that the job has failed, and to say so in their own words.
constexpr absl::Duration kTimeToHearOfFailure = absl::Seconds(2);
// For a latecomer to exit by itself, once no worker with the final state is left.
constexpr absl::Duration kTimeToHearOfFinish = absl::Milliseconds(500);
// A process that is stuck in a driver outlives even SIGKILL.
constexpr absl::Duration kTimeToDie = absl::Seconds(30);
// timeout(1) and others signal a process and then its group, which is one request and not two.
constexpr absl::Duration kSignalEcho = absl::Milliseconds(100);

}  // namespace

Supervisor::Supervisor(const RunOptions& options, Host& host)
    : options_(options),
      host_(host),
      began_(host.Now()),
      policies_(options.replicas(), RestartPolicy(options.max_restarts)),
      recoveries_(options.first_rank(), options.workers, host),
      drill_(options, host) {
  for (int replica = 0; replica < options.replicas(); ++replica) {
    const ReplicaId leader{options.first_rank() + replica * options.ranks_per_replica};
    workers_.push_back({.rank = leader, .gang = Gang(leader, options.ranks_per_replica, host)});
  }
}

void Supervisor::OnEvent(absl::Time time, const Event& event) {
  const bool noise = ending_ || (IsOneOf<event::Waiting>(event) && !any_connected_);
  host_.Log(noise ? LogDebug : LevelOf(event, options_.node), Describe(event));
  drill_.OnEvent(time, event);
  const bool stale = std::visit(
      [&](const auto& which) {
        On(which);
        if constexpr (requires { which.launch; })
          return options_.owns(which.replica) && !Find(which.replica, which.launch);
        return false;
      },
      event);
  if (!stale) recoveries_.OnEvent(time, event);
}

Worker* Supervisor::Find(ReplicaId rank, LaunchId launch) {
  if (!options_.owns(rank)) return nullptr;
  Worker& worker = workers_[ReplicaOf(rank)];
  return worker.running() && worker.launch == launch ? &worker : nullptr;
}

void Supervisor::On(const event::Connected& event) {
  any_connected_ = true;
  if (Worker* worker = Find(event.replica, event.launch)) worker->connected = true;
}

void Supervisor::On(const event::Evicted& event) {
  Worker* worker = Find(event.replica, event.launch);
  if (worker == nullptr || !worker->alive() || ending_ || finished_) return;
  KillHung(*worker, absl::StrCat("hung (", event.reason, ")"));
}

void Supervisor::On(const event::QuorumFormed& event) {
  any_quorum_ = true;
  for (Worker& worker : workers_) {
    worker.joined |= worker.connected && std::ranges::count(event.members, worker.rank) > 0;
  }
}

void Supervisor::On(const event::Committed& event) {
  Worker* worker = Find(event.replica, event.launch);
  if (worker == nullptr) return;
  worker->committed = true;
  policies_[ReplicaOf(worker->rank)].OnCommit();
  verdict_.Clear(worker->rank);
}

void Supervisor::On(const event::Left& event) {
  if (Worker* worker = Find(event.replica, event.launch)) worker->left_at = host_.Now();
}

void Supervisor::On(const event::Finished& /*event*/) {
  finished_ = true;
  CancelRestarts();
}

void Supervisor::On(const event::Failed& event) {
  if (std::exchange(ending_, true)) return;
  verdict_.Fail(absl::AbortedError(event.error.message()));
  terminate_at_ = host_.Now() + kTimeToHearOfFailure;
  CancelRestarts();
}

void Supervisor::OnExit(ReplicaId rank, const Exit& exit) {
  // The worker may have heard of the end before its event has come here.
  const JobStatus job = host_.Status();
  if (job.finished) On(event::Finished{});
  if (!job.failure.ok()) On(event::Failed{job.failure});

  Worker& worker = workers_[ReplicaOf(rank)];
  // In these cases the other ranks may be saving their shards.
  const bool saving = ending_ || finished_ || worker.left_at;
  const absl::Duration patience = saving ? options_.grace_period : absl::ZeroDuration();
  if (const std::optional<Exit> last = worker.gang.OnExit(ShardOf(rank), exit, patience)) {
    OnWorkerExit(worker, *last, job);
  }
}

void Supervisor::OnWorkerExit(Worker& worker, const Exit& exit, const JobStatus& job) {
  const ReplicaId rank = worker.rank;
  worker.phase = Phase::kDone;
  if (ending_) {
    if (!exit.clean() && !asked_to_stop_ && !verdict_.has_suspect()) verdict_.Suspect(rank, exit);
  } else if (finished_) {
    OnExitAfterFinish(worker, exit, job);
  } else if (worker.drained) {
    recoveries_.Close(rank, "was drained");
    host_.Log(LogInfo, absl::StrFormat("rank %d is drained", Raw(rank)));
  } else if (exit.clean()) {
    recoveries_.Close(rank, "exited with status 0 after its restart");
    verdict_.Clear(rank);
  } else {
    RecordFailure(worker, exit);
    PlanRestart(worker, exit);
  }
  host_.ConfirmExit(rank, worker.launch, worker.phase == Phase::kDue);
}

void Supervisor::RecordFailure(const Worker& worker, const Exit& exit) {
  // What the supervisor killed was recorded then.
  if (!worker.killed) recoveries_.OnFailure(worker.rank, FailureOf(worker, exit, host_.Now()));
}

void Supervisor::PlanRestart(Worker& worker, const Exit& exit) {
  verdict_.Suspect(worker.rank, exit);
  if (options_.restart_all) return PlanRestartOfAll(worker, exit);
  if (options_.quorum.shrink_only && any_quorum_) {
    recoveries_.Close(worker.rank, "was not restarted, because of --shrink-only");
    if (done() && !options_.has_other_hosts())
      verdict_.FailBecauseOf(worker.rank, exit, "and no other worker is left");
    return;
  }
  const absl::StatusOr<absl::Duration> delay =
      worker.drilled ? absl::ZeroDuration() : policies_[ReplicaOf(worker.rank)].OnFailure();
  if (delay.ok()) {
    worker.phase = Phase::kDue;
    worker.start_at = host_.Now() + *delay;
    return;
  }
  recoveries_.Close(worker.rank, "was not restarted");
  verdict_.FailBecauseOf(worker.rank, exit, absl::StrCat("and ", delay.status().message()));
  AskToStop(SIGTERM);
}

void Supervisor::OnExitAfterFinish(const Worker& worker, const Exit& exit, const JobStatus& job) {
  const bool finisher = StatusOf(worker, job).ended_normally;
  if (finisher) verdict_.OnFinisherExit(worker.rank, exit);
  recoveries_.Close(worker.rank, "the job finished before it took another step");
  if (exit.clean() || worker.killed) return;
  // A latecomer may well report JobFinished by its exit status, which is no failure.
  if (finisher || exit.signal != 0) {
    RecordFailure(worker, exit);
    recoveries_.Close(worker.rank, "was not restarted, as the job had finished");
  }
}

void Supervisor::OnStopped(ReplicaId rank) {
  Worker& worker = workers_[ReplicaOf(rank)];
  worker.gang.OnStopped(ShardOf(rank));
  if (asked_to_stop_) host_.Signal(rank, SIGCONT);
}

void Supervisor::OnContinued(ReplicaId rank) {
  Worker& worker = workers_[ReplicaOf(rank)];
  worker.gang.OnContinued(ShardOf(rank));
  if (!worker.killed) worker.drilled = false;
}

void Supervisor::Interrupt(int signal, int forwarded) {
  const absl::Time now = host_.Now();
  if (signal == last_signal_ && now < last_signal_at_ + kSignalEcho) return;
  verdict_.Interrupt(signal);
  if (last_signal_ == 0) {
    host_.Log(LogInfo,
              absl::StrFormat("got %s: the workers have %s to exit, or until a second signal",
                              SignalName(signal), HumanDuration(options_.grace_period)));
    AskToStop(forwarded);
  } else if (signal != SIGPIPE) {  // Ctrl-C ends the reader of a pipeline too.
    kill_at_ = now;
  }
  last_signal_ = signal;
  last_signal_at_ = now;
}

void Supervisor::Forward(int signal) {
  for (const Worker& worker : workers_) worker.gang.Signal(signal);
}

void Supervisor::SuspendWorkers() { Forward(SIGSTOP); }

void Supervisor::ResumeWorkers() {
  for (const Worker& worker : workers_) worker.gang.Resume();
  OnTimeLost();
}

void Supervisor::OnTimeLost() { resumed_at_ = host_.Now(); }

absl::Time Supervisor::Tick() {
  absl::Time wake_at = absl::InfiniteFuture();
  for (Worker& worker : workers_) {
    wake_at = std::min({wake_at, TickWorker(worker), TickDrained(worker)});
  }
  if (ending_) return TickEnding();
  wake_at = std::min(wake_at, finished_ ? TickFinished() : TickDrill());
  return finished_ ? wake_at : std::min(wake_at, recoveries_.Tick());
}

absl::Time Supervisor::TickWorker(Worker& worker) {
  if (worker.phase == Phase::kDue && host_.Now() >= worker.start_at) Start(worker);
  if (worker.phase == Phase::kDue) return worker.start_at;
  if (!worker.running()) return absl::InfiniteFuture();
  const std::optional<Gang::Stop> stop = worker.gang.stopped();
  return stop && worker.alive() && !ending_ ? TickStopped(worker, stop->since) : worker.gang.Tick();
}

// The coordinator evicts those that it watches a little sooner than this would.
absl::Time Supervisor::TickStopped(Worker& worker, absl::Time stopped_at) {
  if (workers_.size() == 1 && !options_.has_other_hosts()) return absl::InfiniteFuture();
  const absl::Time due = std::max(stopped_at, resumed_at_) + options_.quorum.heartbeat_timeout;
  if (host_.Now() < due) return due;
  const JobStatus job = host_.Status();
  if (worker.joined && !verdict_.result_is_safe() && !job.held_below && !job.held_above &&
      !AnotherHoldsState(worker, workers_, job)) {
    return host_.Now() + kRecheck;
  }
  KillHung(worker);
  return absl::InfiniteFuture();
}

absl::Time Supervisor::TickDrill() {
  if (const std::optional<ReplicaId> rank = drill_.Tick(workers_)) {
    Worker& victim = workers_[ReplicaOf(*rank)];
    victim.drilled = true;
    if (drill_.signal() == SIGKILL) {
      recoveries_.OnFailure(victim.rank, {.what = DescribeExit({.signal = SIGKILL}),
                                          .began = host_.Now(),
                                          .shard = ShardOf(*rank)});
      victim.killed = true;
    }
    host_.Signal(*rank, drill_.signal());
  }
  return drill_.wake_at();
}

absl::Time Supervisor::TickFinished() {
  const JobStatus job = host_.Status();
  // One that holds the state will end normally at its next call, and may be the one that saves it.
  const bool any_finisher = std::ranges::any_of(workers_, [&](const Worker& worker) {
    const ReplicaStatus status = StatusOf(worker, job);
    return worker.running() && !worker.killed &&
           (status.ended_normally || (status.holds_state && !worker.gang.stopped()));
  });
  const absl::Time now = host_.Now();
  if (any_finisher) {
    dismiss_at_.reset();
    return now + kRecheck;
  }
  if (!dismiss_at_) dismiss_at_ = now + kTimeToHearOfFinish;
  if (now < *dismiss_at_) return *dismiss_at_;
  for (Worker& worker : workers_) {
    if (!worker.running() || worker.killed) continue;
    if (worker.gang.stopped()) {
      KillHung(worker);
    } else {
      worker.Kill();
    }
  }
  abandon_at_ = std::min(abandon_at_, now + kTimeToDie);
  return abandon_at_;
}

absl::Time Supervisor::TickEnding() {
  const absl::Time now = host_.Now();
  if (now >= terminate_at_) AskToStop(SIGTERM);
  if (now >= kill_at_) {
    for (Worker& worker : workers_) worker.gang.Kill();
    kill_at_ = absl::InfiniteFuture();
    abandon_at_ = std::min(abandon_at_, now + kTimeToDie);
  }
  return std::min({terminate_at_, kill_at_, abandon_at_});
}

void Supervisor::Start(Worker& worker) {
  const bool first = worker.launch == LaunchId{};
  const absl::StatusOr<LaunchId> launch = worker.gang.Start();
  worker = {.rank = worker.rank,
            .gang = std::move(worker.gang),
            .phase = launch.ok() ? Phase::kRunning : Phase::kDone,
            .start_at = host_.Now(),
            .launch = launch.value_or(worker.launch)};
  if (launch.ok()) {
    recoveries_.OnStart(worker.rank);
  } else if (first) {
    verdict_.Fail(launch.status());
    AskToStop(SIGTERM);
  } else {
    // The program may be in the middle of a rebuild, which is no reason to lose the job.
    const Exit exit = {.start_error = std::string(launch.status().message())};
    RecordFailure(worker, exit);
    PlanRestart(worker, exit);
  }
}

void Supervisor::KillHung(Worker& worker, const std::string& symptom) {
  recoveries_.OnFailure(worker.rank, HangOf(worker, symptom, host_.Now()));
  worker.Kill();
}

void Supervisor::CancelRestarts() {
  for (Worker& worker : workers_) {
    if (worker.phase != Phase::kDue) continue;
    worker.phase = Phase::kDone;
    // Or the last holder of the state would wait to hand it over, and not write its checkpoint.
    if (!finished_) host_.ConfirmExit(worker.rank, worker.launch, /*restarting=*/false);
  }
}

void Supervisor::AskToStop(int signal) {
  ending_ = true;
  asked_to_stop_ = true;
  CancelRestarts();
  Forward(signal);
  Forward(SIGCONT);
  terminate_at_ = absl::InfiniteFuture();
  kill_at_ = std::min(kill_at_, host_.Now() + options_.grace_period);
}

bool Supervisor::done() const {
  return host_.Now() >= abandon_at_ || std::ranges::all_of(workers_, [](const Worker& worker) {
           return worker.phase == Phase::kDone;
         });
}

int Supervisor::Finish() {
  for (const Worker& worker : workers_) {
    recoveries_.Close(worker.rank, "the job ended before it took another step");
    if (worker.running()) {
      host_.Log(LogWarning, absl::StrFormat("rank %d is still there %s after SIGKILL",
                                            Raw(worker.rank), HumanDuration(kTimeToDie)));
    }
  }
  return verdict_.Report({.job = host_.Status(),
                          .elapsed = host_.Now() - began_,
                          .failures = recoveries_.failures(),
                          .heals = recoveries_.heals()},
                         host_);
}

}  // namespace muster::launch
