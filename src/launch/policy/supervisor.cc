#include "launch/policy/supervisor.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"

namespace muster::launch {
namespace {

using Phase = SupervisedReplica::Phase;

// How often to look again at something that no event announces.
constexpr absl::Duration kRecheck = absl::Milliseconds(100);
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

Supervisor::Supervisor(const RunOptions& options, SupervisorEnv& env, RunSummary summary)
    : options_(options),
      env_(env),
      began_(env.Now()),
      policies_(options.replicas(), RestartPolicy(options.max_restarts)),
      recoveries_(env),
      drill_(options_, env),
      summary_(std::move(summary)) {
  for (int index = 0; index < options.replicas(); ++index) {
    const ReplicaId first_rank{options.first_replica() + index * options.ranks_per_replica};
    replicas_.push_back({.rank = first_rank, .shards = ShardGroup(first_rank, options_, env)});
  }
  if (options.shape().spans_nodes()) nodes_.emplace(options_, env);
}

void Supervisor::OnExit(ReplicaId rank, const Exit& exit) {
  // The worker may have heard of the end before its event has come here.
  const JobStatus job = env_.Status();
  if (job.finished) On(event::Finished{job.step, job.stage});
  if (!job.failure.ok()) On(event::Failed{job.failure});

  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  const std::optional<Exit> last =
      replica.shards.OnExit(ShardOf(rank), exit, ExitTimeout(replica, job));
  if (last) nodes_ ? OnPartExit(*last, job) : OnReplicaExit(replica, *last, job);
}

// How long a replica's ranks have to exit by themselves, once one has failed.
absl::Duration Supervisor::ExitTimeout(const SupervisedReplica& replica,
                                       const JobStatus& job) const {
  if (replica.drilled) return absl::ZeroDuration();
  // In these cases they may be saving their shards.
  if (ending_) return absl::InfiniteDuration();
  if (job.finished || replica.left_at) return options_.grace_period;
  return replica.killed ? kTimeToDump : absl::ZeroDuration();
}

void Supervisor::OnReplicaExit(SupervisedReplica& replica, const Exit& exit, const JobStatus& job) {
  const ReplicaId rank = replica.rank;
  replica.phase = Phase::kDone;
  replica.exit = exit;
  if (!replica.symptom.empty()) replica.exit.symptom = replica.symptom;
  replica.stages = std::max(exit.stages, StatusOf(replica, job).ended_normally ? job.stage + 1 : 0);
  next_look_ = env_.Now();
  if (ending_) {
    if (!exit.clean() && !asked_to_stop_ && !exit_summary_.has_suspect())
      exit_summary_.Suspect(rank, exit);
  } else if (replica.drained) {
    recoveries_.Close(rank, "was drained");
    env_.Log(LogInfo, absl::StrFormat("rank %d is drained", Raw(rank)));
  } else if (replica.restart_asked && !(replica.exit.clean() && job.finished)) {
    if (!replica.killed) {
      recoveries_.OnFailure(
          rank, {.what = "was restarted by hand", .began = env_.Now(), .orderly = true});
    }
    replica.phase = Phase::kDue;
    replica.start_at = env_.Now();
  } else if (replica.exit.clean()) {
    recoveries_.Close(rank, replica.stages > 0 ? "came back for the job's final state"
                                               : "exited with status 0 after its restart");
    exit_summary_.Clear(rank);
    if (Raw(rank) == 0 && replica.left_at && replica.stages <= job.stage) {
      env_.Log(LogWarning,
               "rank 0 has left its loop before the job's end, and will be started again for the "
               "final state; to end the job for all, stop a step");
      replica.phase = Phase::kBackingOff;
      replica.start_at = job.finished ? env_.Now() : absl::InfiniteFuture();
    }
  } else {
    // What the supervisor killed was recorded then.
    if (!replica.killed) recoveries_.OnFailure(rank, FailureOf(replica, exit, env_.Now()));
    PlanRestart(replica, replica.exit, job);
  }
  env_.ConfirmExit(rank, replica.launch, replica.phase == Phase::kDue);
}

void Supervisor::PlanRestart(SupervisedReplica& replica, const Exit& exit, const JobStatus& job) {
  exit_summary_.Suspect(replica.rank, exit);
  if (options_.restart_all) return PlanRestartOfAll(replica, exit);
  if (options_.quorum.shrink_only && any_quorum_ && !job.finished) {
    recoveries_.Close(replica.rank, "was not restarted, because of --shrink-only");
    replica.limit_reached = "no other worker is left";
    replica.start_at = absl::InfiniteFuture();
    // Rank 0 comes back at the end, since it is the one that saves the result.
    if (Raw(replica.rank) == 0) replica.phase = Phase::kBackingOff;
    return;
  }
  RestartPolicy& policy = policies_[ReplicaOf(replica.rank)];
  const bool after_loop = job.finished && replica.stages > job.stage && IsOwnFailure(exit);
  if (after_loop && replica.joined) failed_after_training_.insert(replica.rank);
  const absl::StatusOr<absl::Duration> delay =
      replica.drilled ? absl::ZeroDuration() : policy.OnFailure(after_loop);
  if (delay.ok()) {
    replica.phase = Phase::kDue;
    replica.start_at = env_.Now() + *delay;
    return;
  }
  replica.limit_reached = std::string(delay.status().message());
  if (after_loop && !failed_after_training_.contains(replica.rank)) {
    replica.limit_reached += " (it came back to a loop with no step left, which sets no variable)";
  }
  if (options_.max_restarts) {
    recoveries_.Close(replica.rank, "was not restarted");
    if (job.finished) return;  // Another may be saving the result. CheckResult() judges it.
    FailBecauseOf(replica);
    return AskToStop(SIGTERM);
  }
  const absl::Duration backoff = policy.NextLongDelay();
  replica.phase = Phase::kBackingOff;
  replica.start_at = env_.Now() + backoff;
  const bool alone = std::ranges::none_of(replicas_, &SupervisedReplica::is_active) &&
                     !options_.has_replicas_elsewhere();
  recoveries_.Close(replica.rank,
                    alone || !trains_ || job.finished
                        ? "was not restarted"
                        : absl::StrFormat("sits out for %s, as it %s", HumanDuration(backoff),
                                          replica.limit_reached));
}

void Supervisor::FailBecauseOf(const SupervisedReplica& replica) {
  exit_summary_.FailBecauseOf(replica.rank, replica.exit, "and " + replica.limit_reached);
}

void Supervisor::OnOrphaned(ReplicaId rank) {
  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  if (asked_to_stop_ || replica.killed) return;
  env_.StopProgram(rank, SIGTERM);
  replica.kill_at = env_.Now() + options_.grace_period;
}

void Supervisor::OnStopped(ReplicaId rank) {
  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  replica.shards.OnStopped(ShardOf(rank));
  if (asked_to_stop_) env_.Signal(rank, SIGCONT);
}

void Supervisor::OnContinued(ReplicaId rank) {
  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  replica.shards.OnContinued(ShardOf(rank));
  if (!replica.killed) replica.drilled = false;
}

void Supervisor::Interrupt(int signal, int forwarded) {
  const absl::Time now = env_.Now();
  if (signal == last_signal_ && now < last_signal_at_ + kSignalEcho) return;
  exit_summary_.Interrupt(signal);
  if (last_signal_ == 0) {
    env_.Log(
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
  for (const SupervisedReplica& replica : replicas_) replica.shards.SignalHandlers(signal);
}

void Supervisor::SignalAll(int signal) {
  for (const SupervisedReplica& replica : replicas_) replica.shards.Signal(signal);
}

void Supervisor::ResumeWorkers() {
  for (const SupervisedReplica& replica : replicas_) replica.shards.Resume();
  OnTimeLost();
}

absl::Time Supervisor::Tick() {
  absl::Time wake_at = nodes_ ? TickNodes() : absl::InfiniteFuture();
  if (!ending_) wake_at = std::min(wake_at, TickJob());
  for (SupervisedReplica& replica : replicas_) wake_at = std::min(wake_at, TickReplica(replica));
  if (ending_) return std::min(wake_at, TickEnding());
  return std::min({wake_at, TickDrill(), recoveries_.Tick()});
}

// What no event tells of: who has yet to come, and whether a replica that is backing off is worth
// waiting for.
absl::Time Supervisor::TickJob() {
  const absl::Time now = env_.Now();
  if (now < next_look_) return next_look_;
  const absl::Duration step_timeout = options_.quorum.step_timeout;
  next_look_ = now + std::min(step_timeout / 8, absl::Seconds(1));
  const JobStatus job = env_.Status();
  const bool has_begun = job.total_steps > 0 || job.quorum != QuorumId{};
  trains_ |= has_begun;
  const bool is_early = now < began_ + options_.quorum.join_timeout;
  others_go_on_ = options_.has_replicas_elsewhere() && !job.finished &&
                  (job.held_below || job.held_above || (job.quorum == QuorumId{} && is_early));

  std::vector<ReplicaId> running;
  for (SupervisedReplica& replica : replicas_) {
    // Without a Replica, the job cannot do without any of its workers.
    if (replica.phase == Phase::kBackingOff && !trains_ && !is_early) {
      FailBecauseOf(replica);
      AskToStop(SIGTERM);
    }
    if (replica.running()) running.push_back(replica.rank);
    // A coordinator that restarts forgets those that have finished.
    if (StatusOf(replica, job).launch == replica.launch) replica.stages_seen = job.stage + 1;
    const bool absent =
        has_begun && replica.alive() && !replica.drained && replica.stages_seen <= job.stage;
    replica.absent_since = absent ? std::min(replica.absent_since, now) : absl::InfiniteFuture();
    if (now - std::max(replica.absent_since, resumed_at_) >= step_timeout && absent) {
      KillHung(replica, absl::StrFormat("hung (did not get to its loop within %s)",
                                        HumanDuration(step_timeout)));
    }
  }
  if (!job.finished || running.size() == replicas_.size()) {
    exits_awaited_since_.reset();
  } else if (!exits_awaited_since_) {
    exits_awaited_since_ = now;
  } else if (now - *exits_awaited_since_ >= kUnusualWait && !running.empty()) {
    exits_awaited_since_ = absl::InfiniteFuture();
    env_.Log(LogInfo,
             absl::StrFormat("training has finished; waiting for %s to exit", HumanRanks(running)));
  }
  return next_look_;
}

absl::Time Supervisor::TickReplica(SupervisedReplica& replica) {
  const auto is_planned = [&] {
    return replica.phase == Phase::kDue || (replica.phase == Phase::kBackingOff && trains_);
  };
  if (is_planned() && env_.Now() >= replica.start_at) {
    if (nodes_ && !nodes_->AskToStart()) return AwaitNodes();
    Start(replica);
  }
  if (is_planned()) return replica.start_at;
  if (!replica.running() || (nodes_ && !nodes_->runs())) return absl::InfiniteFuture();
  const absl::Time kill_at =
      replica.killed ? replica.kill_at
                     : std::max(replica.kill_at, env_.SavingAt() + options_.grace_period);
  if (env_.Now() >= kill_at) {
    if (!replica.killed) {
      KillHung(replica, absl::StrCat(replica.restart_asked ? "was restarted by hand, and " : "",
                                     "did not exit within ", HumanDuration(options_.grace_period)));
      return env_.Now();
    }
    replica.Kill();
    return absl::InfiniteFuture();
  }
  const std::optional<ShardGroup::Stop> stop = replica.shards.stopped();
  return std::min(kill_at, stop && replica.alive() && !ending_ ? TickStopped(replica, stop->since)
                                                               : replica.shards.Tick());
}

// The coordinator evicts those that it watches a little sooner than this would.
absl::Time Supervisor::TickStopped(SupervisedReplica& replica, absl::Time stopped_at) {
  const absl::Time since = std::max(stopped_at, resumed_at_);
  const absl::Time due = since + options_.quorum.heartbeat_timeout;
  if (env_.Now() < due) return due;
  const JobStatus job = env_.Status();
  const bool alone = replicas_.size() == 1 && !options_.has_replicas_elsewhere();
  const bool needed = replica.joined && !job.finished && !job.held_below && !job.held_above &&
                      !AnotherHoldsState(replica, replicas_, job);
  // It may be in a debugger. A job that trains goes back to its checkpoint in the end.
  if ((alone || needed) && (!trains_ || env_.Now() < since + options_.quorum.step_timeout)) {
    return env_.Now() + kRecheck;
  }
  KillHung(replica);
  return absl::InfiniteFuture();
}

absl::Time Supervisor::TickDrill() {
  if (const std::optional<ReplicaId> rank = drill_.Tick(replicas_)) {
    SupervisedReplica& victim = replicas_[ReplicaOf(*rank)];
    victim.drilled = true;
    if (drill_.signal() == SIGKILL) {
      recoveries_.OnFailure(victim.rank, {.what = DescribeExit({.signal = SIGKILL}),
                                          .began = env_.Now(),
                                          .shard = ShardOf(*rank)});
      victim.killed = true;
    }
    env_.Signal(*rank, drill_.signal());
  }
  return drill_.wake_at();
}

absl::Time Supervisor::TickEnding() {
  const absl::Time now = env_.Now();
  if (now >= terminate_at_) AskToStop(SIGTERM);
  if (now >= kill_at_ && !kill_now_) {
    kill_at_ = env_.SavingAt() + std::max(options_.grace_period, absl::Seconds(1));
    if (now >= kill_at_ && !std::exchange(asked_to_save_, true) && env_.AskToSave()) {
      kill_at_ = now + kTimeToBeginSave;
    }
  }
  if (now >= kill_at_) {
    std::vector<ReplicaId> late;
    for (SupervisedReplica& replica : replicas_) {
      if (replica.running()) late.push_back(replica.rank);
      replica.shards.Kill();
    }
    if (!late.empty()) {
      env_.Log(LogWarning,
               absl::StrFormat("killing %s, %s", HumanRanks(late),
                               kill_now_ ? "for a second signal" : "as the grace period is over"));
    }
    kill_at_ = absl::InfiniteFuture();
    abandon_at_ = std::min(abandon_at_, now + kTimeToDie);
  }
  return std::min({terminate_at_, kill_at_, abandon_at_});
}

void Supervisor::Start(SupervisedReplica& replica) {
  const bool first = replica.launch == LaunchId{};
  absl::StatusOr<LaunchId> launch = replica.shards.Start();
  const Exit refusal = {.start_error = std::string(launch.status().message()),
                        .shard = options_.first_shard()};
  if (nodes_) {
    const LaunchId shared = nodes_->OnStart(launch.value_or(LaunchId{}));
    if (launch.ok()) launch = shared;
    if (!launch.ok()) nodes_->OnExit(refusal, kBlameForSymptom);
  }
  replica = {.rank = replica.rank,
             .shards = std::move(replica.shards),
             .phase = launch.ok() ? Phase::kRunning : Phase::kDone,
             .start_at = env_.Now(),
             .launch = launch.value_or(replica.launch)};
  if (launch.ok()) {
    recoveries_.OnStart(replica.rank, any_connected_);
  } else if (first) {
    exit_summary_.Fail(launch.status());
    AskToStop(SIGTERM);
  } else {
    // The program may be in the middle of a rebuild, which is no reason to lose the job.
    replica.exit = refusal;
    recoveries_.OnFailure(replica.rank, FailureOf(replica, replica.exit, env_.Now()));
    PlanRestart(replica, replica.exit, env_.Status());
    env_.ConfirmExit(replica.rank, replica.launch, replica.phase == Phase::kDue);
  }
}

void Supervisor::KillHung(SupervisedReplica& replica, const std::string& symptom) {
  const RecoveryLog::Failure failure = HangOf(replica, symptom, env_.Now());
  replica.symptom = failure.what;
  if (!replica.drained) recoveries_.OnFailure(replica.rank, failure);
  // Python's faulthandler and the library each print a stack on this, and let the process die.
  const bool stopped = replica.shards.stopped().has_value();
  if (!stopped) {
    env_.Log(LogWarning,
             absl::StrFormat("rank %d %s, and is killed", Raw(replica.rank), failure.what));
  }
  if (stopped || !replica.shards.SignalHandlers(SIGABRT)) return replica.Kill();
  replica.killed = true;
  replica.kill_at = env_.Now() + kTimeToDump;
}

void Supervisor::CancelRestart(SupervisedReplica& replica) {
  if (nodes_) nodes_->Withdraw();
  if (replica.running() || std::exchange(replica.phase, Phase::kDone) != Phase::kDue) return;
  // Or the last holder of the state would wait to hand it over.
  env_.ConfirmExit(replica.rank, replica.launch, /*restarting=*/false);
}

void Supervisor::AskToStop(int signal) {
  ending_ = true;
  asked_to_stop_ = true;
  for (SupervisedReplica& replica : replicas_) CancelRestart(replica);
  for (const SupervisedReplica& replica : replicas_) replica.shards.StopPrograms(signal);
  SignalAll(SIGCONT);
  terminate_at_ = absl::InfiniteFuture();
  kill_at_ = std::min(kill_at_, env_.Now() + options_.grace_period);
}

bool Supervisor::done() const {
  return env_.Now() >= abandon_at_ ||
         std::ranges::none_of(replicas_, [&](const SupervisedReplica& replica) {
           return replica.is_active() || (replica.phase == Phase::kBackingOff && others_go_on_);
         });
}

RunSummary Supervisor::summary() const {
  RunSummary summary = summary_;
  summary.NoteStart(began_);
  summary.AddRecoveries(recoveries_.failures(), recoveries_.heals());
  return summary;
}

JobFolder::Ending Supervisor::Conclude(const absl::Status& error) {
  const JobStatus job = env_.Status();
  summary_.NoteStatus(job);
  if (exit_summary_.is_success()) CheckResult(job);
  if (exit_summary_.is_success() && job.finished && !error.ok()) exit_summary_.Fail(error);
  if (!job.finished || (last_signal_ != 0 && job.step < job.total_steps))
    return JobFolder::Ending::kUnfinished;
  return exit_summary_.is_success() && missing_.empty() ? JobFolder::Ending::kClean
                                                        : JobFolder::Ending::kFinished;
}

// Before the first quorum nobody holds the state, and a node that was drained leaves it to the
// rest.
bool Supervisor::GoesOnElsewhere(const JobStatus& job) const {
  const bool drained_early = job.quorum == QuorumId{} && options_.has_replicas_elsewhere() &&
                             std::ranges::all_of(replicas_, &SupervisedReplica::drained);
  return !job.finished && (job.held_below || job.held_above || drained_early);
}

// Status 0 says that the job has its whole result.
void Supervisor::CheckResult(const JobStatus& job) {
  if (GoesOnElsewhere(job)) return;
  const bool has_other_main = std::ranges::any_of(replicas_, [&](const SupervisedReplica& each) {
    return each.exit.was_main && each.exit.clean() && each.stages > job.stage;
  });
  for (const SupervisedReplica& replica : replicas_) {
    const bool had_result = replica.stages > job.stage;
    const bool is_first = Raw(replica.rank) == 0 && !has_other_main;
    // Of the others, one that only fails to come back is as one that never started.
    const bool counts = had_result && (is_first || failed_after_training_.contains(replica.rank));
    if (!replica.limit_reached.empty() && (!job.finished || counts)) FailBecauseOf(replica);
    if (!job.finished || (had_result && replica.exit.clean())) continue;
    const bool left = replica.drained || (replica.left_at && replica.exit.clean());
    if (is_first || !left) missing_.push_back(replica.rank);
    if (is_first && !replica.drained) {
      exit_summary_.FailBecauseOf(replica.rank, replica.exit,
                                  "without the job's final state, which is rank 0's to save");
    }
  }
  if (!job.finished && (job.total_steps > 0 || job.quorum != QuorumId{})) {
    exit_summary_.Fail(absl::AbortedError(
        "every worker has exited, and the job has not finished; to end it early, stop a step, or "
        "break out of the loop on every worker"));
  }
}

int Supervisor::Finish(const std::string& state) {
  for (const SupervisedReplica& replica : replicas_) {
    recoveries_.Close(replica.rank, "the job ended before it took another step");
    if (replica.running()) {
      env_.Log(LogWarning, absl::StrFormat("rank %d is still there %s after SIGKILL",
                                           Raw(replica.rank), HumanDuration(kTimeToDie)));
    }
  }
  const RunSummary whole = summary();
  const JobStatus job = env_.Status();
  std::string line =
      absl::StrFormat("the job %s %s, %s", exit_summary_.Outcome(job, GoesOnElsewhere(job), whole),
                      HumanDuration(env_.Now() - whole.began()), whole.Details());
  if (!missing_.empty()) line += "; " + HumanRanks(missing_) + " did not end with the final state";
  // A wrapper such as `| tee` hides a failure that comes before the Replica.
  if (exit_summary_.is_success() && job.total_steps == 0 && !job.finished &&
      !options_.restart_all) {
    line += "; steps are counted only in a program with a Replica";
  }
  return exit_summary_.Report(state.empty() ? line : line + "; " + state, env_);
}

void Supervisor::Drain(ReplicaId rank) {
  if (!options_.owns(rank) || ending_) return;
  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  if (std::exchange(replica.drained, true)) return;
  if (replica.phase == Phase::kDue) recoveries_.Close(replica.rank, "was drained");
  CancelRestart(replica);
  // The coordinator tells those that it knows, since a signal would end a shell around them.
  if (!replica.running() || replica.connected) return;
  replica.shards.StopPrograms(SIGTERM);
  replica.kill_at = env_.Now() + options_.grace_period;
}

bool Supervisor::needs_coordinator() const {
  if (nodes_ && !ending_ && replicas_.front().phase == Phase::kDue) return true;
  return any_connected_ && !ending_ &&
         std::ranges::any_of(replicas_, [](const SupervisedReplica& replica) {
           return replica.running() && !replica.connected;
         });
}

bool Supervisor::is_joining(ReplicaId rank) const {
  const SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  return replica.running() && replica.connected && !replica.committed;
}

void Supervisor::PlanRestartOfAll(const SupervisedReplica& replica, const Exit& exit) {
  const absl::Status limit = env_.RestartAll(
      absl::StrFormat("rank %d %s", Raw(replica.rank) + exit.shard, DescribeExit(exit)));
  if (!limit.ok()) {
    recoveries_.Close(replica.rank, "was not restarted");
    exit_summary_.FailBecauseOf(replica.rank, exit, absl::StrCat("and ", limit.message()));
  }
  AskToStop(SIGTERM);
}

void Supervisor::StopAll(const absl::Status& error) {
  exit_summary_.Fail(error);
  if (!asked_to_stop_) AskToStop(SIGTERM);
}

}  // namespace muster::launch
