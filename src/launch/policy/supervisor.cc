#include "launch/policy/supervisor.h"

#include <algorithm>
#include <csignal>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"
#include "base/variants.h"

namespace muster::launch {
namespace {

using Phase = Worker::Phase;

// How often to look again at something that no event announces.
constexpr absl::Duration kRecheck = absl::Milliseconds(100);
// For workers to hear that the job has failed, and to say so in their own words.
constexpr absl::Duration kTimeToHearOfFailure = absl::Seconds(2);
// For a hung worker to print its stacks.
constexpr absl::Duration kTimeToDump = absl::Seconds(1);
// For a replica whose program has not acted on a signal to begin saving its state.
constexpr absl::Duration kTimeToBeginSave = absl::Seconds(3);
constexpr absl::Duration kUnusualWait = absl::Seconds(30);
// A process that is stuck in a driver outlives even SIGKILL.
constexpr absl::Duration kTimeToDie = absl::Seconds(30);
// timeout(1) and others signal a process and then its group, which is one request and not two.
constexpr absl::Duration kSignalEcho = absl::Milliseconds(100);

// As opposed to a kill from outside, or a hang.
bool IsOwnFailure(const Exit& exit) {
  const int signal = exit.fatal_signal();
  return exit.symptom.empty() && signal != SIGKILL && signal != SIGTERM && signal != SIGINT &&
         signal != SIGHUP;
}

}  // namespace

Supervisor::Supervisor(const RunOptions& options, Host& host, RunSummary summary)
    : options_(options),
      host_(host),
      began_(host.Now()),
      policies_(options.replicas(), RestartPolicy(options.max_restarts)),
      recoveries_(options.first_rank(), options.workers, host),
      drill_(options, host),
      summary_(std::move(summary)) {
  for (int replica = 0; replica < options.replicas(); ++replica) {
    const ReplicaId leader{options.first_rank() + replica * options.ranks_per_replica};
    workers_.push_back({.rank = leader, .gang = Gang(leader, options.ranks_per_replica, host)});
  }
}

void Supervisor::OnEvent(absl::Time time, const Event& event) {
  const bool noise = ending_ || (IsOneOf<event::Waiting>(event) && !any_connected_);
  host_.Log(noise ? LogDebug : LevelOf(event, options_.node), Describe(event));
  if (IsOneOf<event::QuorumFormed, event::RolledBack, event::Finished>(event)) {
    std::string line = summary_.Note(event, host_.Status());
    if (!line.empty()) host_.Log(LogInfo, std::move(line));
  }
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
  any_connected_ = trains_ = true;
  if (Worker* worker = Find(event.replica, event.launch)) {
    worker->connected = true;
    if (worker->drained && !worker->killed) worker->kill_at = absl::InfiniteFuture();
    worker->absent_since = absl::InfiniteFuture();
  }
}

void Supervisor::On(const event::Evicted& event) {
  Worker* worker = Find(event.replica, event.launch);
  if (worker == nullptr || !worker->alive() || ending_) return;
  KillHung(*worker, absl::StrCat("hung (", event.reason, ")"));
}

void Supervisor::On(const event::QuorumFormed& event) {
  any_quorum_ = trains_ = true;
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

void Supervisor::On(const event::Finished& event) {
  if (event.stage < finished_stages_) return;
  finished_stages_ = event.stage + 1;
  // What follows the loop may be theirs to do.
  for (Worker& worker : workers_) {
    if (worker.phase == Phase::kBenched) worker.start_at = host_.Now();
  }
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
  if (job.finished) On(event::Finished{job.step, job.stage});
  if (!job.failure.ok()) On(event::Failed{job.failure});

  Worker& worker = workers_[ReplicaOf(rank)];
  absl::Duration patience = worker.killed ? kTimeToDump : absl::ZeroDuration();
  // In these cases the other ranks may be saving their shards.
  if (job.finished || worker.left_at) patience = options_.grace_period;
  if (ending_) patience = absl::InfiniteDuration();
  if (worker.drilled) patience = absl::ZeroDuration();
  if (const std::optional<Exit> last = worker.gang.OnExit(ShardOf(rank), exit, patience)) {
    OnWorkerExit(worker, *last, job);
  }
}

void Supervisor::OnWorkerExit(Worker& worker, const Exit& exit, const JobStatus& job) {
  const ReplicaId rank = worker.rank;
  worker.phase = Phase::kDone;
  worker.exit = exit;
  if (!worker.symptom.empty()) worker.exit.symptom = worker.symptom;
  worker.stages = std::max(exit.stages, StatusOf(worker, job).ended_normally ? job.stage + 1 : 0);
  next_look_ = host_.Now();
  if (ending_) {
    if (!exit.clean() && !asked_to_stop_ && !verdict_.has_suspect()) verdict_.Suspect(rank, exit);
  } else if (worker.drained) {
    recoveries_.Close(rank, "was drained");
    host_.Log(LogInfo, absl::StrFormat("rank %d is drained", Raw(rank)));
  } else if (worker.exit.clean()) {
    recoveries_.Close(rank, worker.stages > 0 ? "came back for the job's final state"
                                              : "exited with status 0 after its restart");
    verdict_.Clear(rank);
    if (Raw(rank) == 0 && worker.left_at && worker.stages <= job.stage) {
      host_.Log(LogWarning,
                "rank 0 has left its loop before the job's end, and will be started again for the "
                "final state; to end the job for all, stop a step");
      worker.phase = Phase::kBenched;
      worker.start_at = job.finished ? host_.Now() : absl::InfiniteFuture();
    }
  } else {
    RecordFailure(worker, exit);
    PlanRestart(worker, worker.exit, job);
  }
  host_.ConfirmExit(rank, worker.launch, worker.phase == Phase::kDue);
}

void Supervisor::RecordFailure(const Worker& worker, const Exit& exit) {
  // What the supervisor killed was recorded then.
  if (!worker.killed) recoveries_.OnFailure(worker.rank, FailureOf(worker, exit, host_.Now()));
}

void Supervisor::PlanRestart(Worker& worker, const Exit& exit, const JobStatus& job) {
  verdict_.Suspect(worker.rank, exit);
  if (options_.restart_all) return PlanRestartOfAll(worker, exit);
  if (options_.quorum.shrink_only && any_quorum_ && !job.finished) {
    recoveries_.Close(worker.rank, "was not restarted, because of --shrink-only");
    worker.limit_reached = "no other worker is left";
    worker.start_at = absl::InfiniteFuture();
    // Rank 0 comes back at the end, since it is the one that saves the result.
    if (Raw(worker.rank) == 0) worker.phase = Phase::kBenched;
    return;
  }
  RestartPolicy& policy = policies_[ReplicaOf(worker.rank)];
  const bool after_loop = job.finished && worker.stages > job.stage && IsOwnFailure(exit);
  if (after_loop && worker.joined) failed_after_training_.insert(worker.rank);
  const absl::StatusOr<absl::Duration> delay =
      worker.drilled ? absl::ZeroDuration() : policy.OnFailure(after_loop);
  if (delay.ok()) {
    worker.phase = Phase::kDue;
    worker.start_at = host_.Now() + *delay;
    return;
  }
  worker.limit_reached = std::string(delay.status().message());
  if (after_loop && !failed_after_training_.contains(worker.rank)) {
    worker.limit_reached += " (it came back to a loop with no step left, which sets no variable)";
  }
  if (options_.max_restarts) {
    recoveries_.Close(worker.rank, "was not restarted");
    if (job.finished) return;  // Another may be saving the result. CheckResult() judges it.
    FailBecauseOf(worker);
    return AskToStop(SIGTERM);
  }
  const absl::Duration bench = policy.NextBench();
  worker.phase = Phase::kBenched;
  worker.start_at = host_.Now() + bench;
  const bool alone =
      std::ranges::none_of(workers_, &Worker::is_active) && !options_.has_other_hosts();
  recoveries_.Close(worker.rank, alone || !trains_ || job.finished
                                     ? "was not restarted"
                                     : absl::StrFormat("sits out for %s, as it %s",
                                                       HumanDuration(bench), worker.limit_reached));
}

void Supervisor::FailBecauseOf(const Worker& worker) {
  verdict_.FailBecauseOf(worker.rank, worker.exit, "and " + worker.limit_reached);
}

void Supervisor::OnOrphaned(ReplicaId rank) {
  Worker& worker = workers_[ReplicaOf(rank)];
  if (asked_to_stop_ || worker.killed) return;
  host_.StopProgram(rank, SIGTERM);
  worker.kill_at = host_.Now() + options_.grace_period;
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
    host_.Log(
        LogInfo,
        absl::StrFormat(
            "got %s: the workers have %s to exit, longer while they save, or until a second signal",
            SignalName(signal), HumanDuration(options_.grace_period)));
    AskToStop(forwarded);
  } else if (signal != SIGPIPE) {  // Ctrl-C ends the reader of a pipeline too.
    kill_at_ = now;
    kill_now_ = true;
  }
  last_signal_ = signal;
  last_signal_at_ = now;
}

void Supervisor::Forward(int signal) {
  for (const Worker& worker : workers_) worker.gang.SignalHandlers(signal);
}

void Supervisor::SignalAll(int signal) {
  for (const Worker& worker : workers_) worker.gang.Signal(signal);
}

void Supervisor::SuspendWorkers() { SignalAll(SIGSTOP); }

void Supervisor::ResumeWorkers() {
  for (const Worker& worker : workers_) worker.gang.Resume();
  OnTimeLost();
}

void Supervisor::OnTimeLost() { resumed_at_ = host_.Now(); }

absl::Time Supervisor::Tick() {
  absl::Time wake_at = ending_ ? absl::InfiniteFuture() : TickJob();
  for (Worker& worker : workers_) wake_at = std::min(wake_at, TickWorker(worker));
  if (ending_) return std::min(wake_at, TickEnding());
  return std::min({wake_at, TickDrill(), recoveries_.Tick()});
}

// What no event tells of: who has yet to come, and whether a benched worker is worth waiting for.
absl::Time Supervisor::TickJob() {
  const absl::Time now = host_.Now();
  if (now < next_look_) return next_look_;
  const absl::Duration step_timeout = options_.quorum.step_timeout;
  next_look_ = now + std::min(step_timeout / 8, absl::Seconds(1));
  const JobStatus job = host_.Status();
  const bool has_begun = job.total_steps > 0 || job.quorum != QuorumId{};
  trains_ |= has_begun;
  const bool is_early = now < began_ + options_.quorum.join_timeout;
  others_go_on_ = options_.has_other_hosts() && !job.finished &&
                  (job.held_below || job.held_above || (job.quorum == QuorumId{} && is_early));

  std::vector<ReplicaId> running;
  for (Worker& worker : workers_) {
    // Without a Replica, the job cannot do without any of its workers.
    if (worker.phase == Phase::kBenched && !trains_ && !is_early) {
      FailBecauseOf(worker);
      AskToStop(SIGTERM);
    }
    if (worker.running()) running.push_back(worker.rank);
    // A coordinator that restarts forgets those that have finished.
    if (StatusOf(worker, job).launch == worker.launch) worker.stages_seen = job.stage + 1;
    const bool absent =
        has_begun && worker.alive() && !worker.drained && worker.stages_seen <= job.stage;
    worker.absent_since = absent ? std::min(worker.absent_since, now) : absl::InfiniteFuture();
    if (now - std::max(worker.absent_since, resumed_at_) >= step_timeout && absent) {
      KillHung(worker, absl::StrFormat("hung (did not get to its loop within %s)",
                                       HumanDuration(step_timeout)));
    }
  }
  if (!job.finished || running.size() == workers_.size()) {
    exits_awaited_since_.reset();
  } else if (!exits_awaited_since_) {
    exits_awaited_since_ = now;
  } else if (now - *exits_awaited_since_ >= kUnusualWait && !running.empty()) {
    exits_awaited_since_ = absl::InfiniteFuture();
    host_.Log(LogInfo, absl::StrFormat("training has finished; waiting for %s to exit",
                                       HumanRanks(running)));
  }
  return next_look_;
}

absl::Time Supervisor::TickWorker(Worker& worker) {
  const auto is_planned = [&] {
    return worker.phase == Phase::kDue || (worker.phase == Phase::kBenched && trains_);
  };
  if (is_planned() && host_.Now() >= worker.start_at) Start(worker);
  if (is_planned()) return worker.start_at;
  if (!worker.running()) return absl::InfiniteFuture();
  const absl::Time kill_at =
      worker.killed ? worker.kill_at
                    : std::max(worker.kill_at, host_.SavingAt() + options_.grace_period);
  if (host_.Now() >= kill_at) {
    if (!worker.killed) {
      KillHung(worker, "did not exit within " + HumanDuration(options_.grace_period));
      return host_.Now();
    }
    worker.Kill();
    return absl::InfiniteFuture();
  }
  const std::optional<Gang::Stop> stop = worker.gang.stopped();
  return std::min(kill_at, stop && worker.alive() && !ending_ ? TickStopped(worker, stop->since)
                                                              : worker.gang.Tick());
}

// The coordinator evicts those that it watches a little sooner than this would.
absl::Time Supervisor::TickStopped(Worker& worker, absl::Time stopped_at) {
  const absl::Time since = std::max(stopped_at, resumed_at_);
  const absl::Time due = since + options_.quorum.heartbeat_timeout;
  if (host_.Now() < due) return due;
  const JobStatus job = host_.Status();
  const bool alone = workers_.size() == 1 && !options_.has_other_hosts();
  const bool needed = worker.joined && !job.finished && !job.held_below && !job.held_above &&
                      !AnotherHoldsState(worker, workers_, job);
  // It may be in a debugger. A job that trains goes back to its checkpoint in the end.
  if ((alone || needed) && (!trains_ || host_.Now() < since + options_.quorum.step_timeout)) {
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

absl::Time Supervisor::TickEnding() {
  const absl::Time now = host_.Now();
  if (now >= terminate_at_) AskToStop(SIGTERM);
  if (now >= kill_at_ && !kill_now_) {
    kill_at_ = host_.SavingAt() + std::max(options_.grace_period, absl::Seconds(1));
    if (now >= kill_at_ && !std::exchange(asked_to_save_, true) && host_.AskToSave()) {
      kill_at_ = now + kTimeToBeginSave;
    }
  }
  if (now >= kill_at_) {
    std::vector<ReplicaId> late;
    for (Worker& worker : workers_) {
      if (worker.running()) late.push_back(worker.rank);
      worker.gang.Kill();
    }
    if (!late.empty()) {
      host_.Log(LogWarning,
                absl::StrFormat("killing %s, %s", HumanRanks(late),
                                kill_now_ ? "for a second signal" : "as the grace period is over"));
    }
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
    worker.exit = {.start_error = std::string(launch.status().message())};
    RecordFailure(worker, worker.exit);
    PlanRestart(worker, worker.exit, host_.Status());
    host_.ConfirmExit(worker.rank, worker.launch, worker.phase == Phase::kDue);
  }
}

void Supervisor::KillHung(Worker& worker, const std::string& symptom) {
  const RecoveryLog::Failure failure = HangOf(worker, symptom, host_.Now());
  worker.symptom = failure.what;
  if (!worker.drained) recoveries_.OnFailure(worker.rank, failure);
  // Python's faulthandler and the library each print a stack on this, and let the process die.
  const bool stopped = worker.gang.stopped().has_value();
  if (!stopped) {
    host_.Log(LogWarning,
              absl::StrFormat("rank %d %s, and is killed", Raw(worker.rank), failure.what));
  }
  if (stopped || !worker.gang.SignalHandlers(SIGABRT)) return worker.Kill();
  worker.killed = true;
  worker.kill_at = host_.Now() + kTimeToDump;
}

void Supervisor::CancelRestarts() {
  for (Worker& worker : workers_) {
    if (worker.running()) continue;
    // Or the last holder of the state would wait to hand it over.
    if (std::exchange(worker.phase, Phase::kDone) == Phase::kDue) {
      host_.ConfirmExit(worker.rank, worker.launch, /*restarting=*/false);
    }
  }
}

void Supervisor::AskToStop(int signal) {
  ending_ = true;
  asked_to_stop_ = true;
  CancelRestarts();
  for (const Worker& worker : workers_) worker.gang.StopPrograms(signal);
  SignalAll(SIGCONT);
  terminate_at_ = absl::InfiniteFuture();
  kill_at_ = std::min(kill_at_, host_.Now() + options_.grace_period);
}

bool Supervisor::done() const {
  return host_.Now() >= abandon_at_ || std::ranges::none_of(workers_, [&](const Worker& worker) {
           return worker.is_active() || (worker.phase == Phase::kBenched && others_go_on_);
         });
}

RunSummary Supervisor::summary() const {
  RunSummary summary = summary_;
  summary.AddRecoveries(recoveries_.failures(), recoveries_.heals());
  return summary;
}

JobFolder::Ending Supervisor::Conclude(const absl::Status& objection) {
  const JobStatus job = host_.Status();
  summary_.NoteStatus(job);
  if (verdict_.is_success()) CheckResult(job);
  if (verdict_.is_success() && job.finished && !objection.ok()) verdict_.Fail(objection);
  if (!job.finished || (last_signal_ != 0 && job.step < job.total_steps))
    return JobFolder::Ending::kUnfinished;
  return verdict_.is_success() && missing_.empty() ? JobFolder::Ending::kClean
                                                   : JobFolder::Ending::kFinished;
}

// Before the first quorum nobody holds the state, and a host that was drained leaves it to the
// rest.
bool Supervisor::GoesOnElsewhere(const JobStatus& job) const {
  const bool drained_early = job.quorum == QuorumId{} && options_.has_other_hosts() &&
                             std::ranges::all_of(workers_, &Worker::drained);
  return !job.finished && (job.held_below || job.held_above || drained_early);
}

// Status 0 says that the job has its whole result.
void Supervisor::CheckResult(const JobStatus& job) {
  if (GoesOnElsewhere(job)) return;
  for (const Worker& worker : workers_) {
    const bool had_result = worker.stages > job.stage;
    const bool is_first = Raw(worker.rank) == 0;
    // Of the others, one that only fails to come back is as one that never started.
    const bool counts = had_result && (is_first || failed_after_training_.contains(worker.rank));
    if (!worker.limit_reached.empty() && (!job.finished || counts)) FailBecauseOf(worker);
    if (!job.finished || (had_result && worker.exit.clean())) continue;
    const bool left = worker.drained || (worker.left_at && worker.exit.clean());
    if (is_first || !left) missing_.push_back(worker.rank);
    if (is_first && !worker.drained) {
      verdict_.FailBecauseOf(worker.rank, worker.exit,
                             "without the job's final state, which is rank 0's to save");
    }
  }
  if (!job.finished && (job.total_steps > 0 || job.quorum != QuorumId{})) {
    verdict_.Fail(absl::AbortedError(
        "every worker has exited, and the job has not finished; to end it early, stop a step, or "
        "break out of the loop on every worker"));
  }
}

int Supervisor::Finish(const std::string& state) {
  for (const Worker& worker : workers_) {
    recoveries_.Close(worker.rank, "the job ended before it took another step");
    if (worker.running()) {
      host_.Log(LogWarning, absl::StrFormat("rank %d is still there %s after SIGKILL",
                                            Raw(worker.rank), HumanDuration(kTimeToDie)));
    }
  }
  const RunSummary whole = summary();
  const JobStatus job = host_.Status();
  std::string missing;
  if (!missing_.empty()) missing = HumanRanks(missing_) + " did not end with the final state";
  // A wrapper such as `| tee` hides a failure that comes before the Replica.
  if (verdict_.is_success() && job.total_steps == 0 && !job.finished && !options_.restart_all) {
    missing = "no worker began a step loop";
  }
  return verdict_.Report({job, GoesOnElsewhere(job), host_.Now() - began_, whole, {missing, state}},
                         host_);
}

LogLevel LevelOf(const Event& event, int own_node) {
  if (const auto* host = std::get_if<event::HostChanged>(&event)) {
    if (host->node == own_node) return LogDebug;
    return IsTrouble(event) ? LogWarning : LogInfo;
  }
  const bool warn = IsOneOf<event::RolledBack, event::Benched, event::Misconfigured, event::Waiting,
                            event::Diverged>(event);
  return warn ? LogWarning : LogDebug;
}

void Supervisor::OnStatus(const JobStatus& job) {
  if (job.finished) On(event::Finished{job.step, job.stage});
  if (!job.failure.ok()) On(event::Failed{job.failure});
  any_quorum_ |= job.quorum != QuorumId{};
  // Workers that were cut off with this host need as long to be heard again.
  const bool settled = host_.Now() >= resumed_at_ + options_.quorum.heartbeat_timeout;
  for (const ReplicaStatus& replica : job.replicas) {
    Worker* const worker = Find(replica.replica, replica.launch);
    if (worker == nullptr) continue;
    if (!worker->connected) OnEvent(host_.Now(), event::Connected{replica.replica, replica.launch});
    worker->joined |= replica.in_quorum;
    if (replica.committed && !worker->committed) {
      OnEvent(host_.Now(),
              event::Committed{replica.replica, replica.launch, job.quorum, replica.step});
    }
    if (replica.evicted && settled)
      On(event::Evicted{replica.replica, replica.launch, "was evicted"});
  }
}

void Supervisor::Drain(ReplicaId rank) {
  if (!options_.owns(rank) || ending_) return;
  Worker& worker = workers_[ReplicaOf(rank)];
  if (std::exchange(worker.drained, true)) return;
  if (worker.running()) {
    // The coordinator tells those that it knows, since a signal would end a shell around them.
    if (worker.connected) return;
    worker.gang.StopPrograms(SIGTERM);
    worker.kill_at = host_.Now() + options_.grace_period;
  } else if (std::exchange(worker.phase, Worker::Phase::kDone) == Worker::Phase::kDue) {
    recoveries_.Close(worker.rank, "was drained");
    host_.ConfirmExit(worker.rank, worker.launch, /*restarting=*/false);
  }
}

bool Supervisor::needs_coordinator() const {
  return any_connected_ && !ending_ && std::ranges::any_of(workers_, [](const Worker& worker) {
           return worker.running() && !worker.connected;
         });
}

void Supervisor::PlanRestartOfAll(const Worker& worker, const Exit& exit) {
  const absl::Status limit = host_.RestartAll(
      absl::StrFormat("rank %d %s", Raw(worker.rank) + exit.shard, DescribeExit(exit)));
  if (!limit.ok()) {
    recoveries_.Close(worker.rank, "was not restarted");
    verdict_.FailBecauseOf(worker.rank, exit, absl::StrCat("and ", limit.message()));
  }
  AskToStop(SIGTERM);
}

void Supervisor::StopAll(const absl::Status& error) {
  verdict_.Fail(error);
  if (!asked_to_stop_) AskToStop(SIGTERM);
}

}  // namespace muster::launch
