#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "launch/job_folder.h"
#include "launch/options.h"
#include "launch/policy/drill.h"
#include "launch/policy/exit.h"
#include "launch/policy/exit_summary.h"
#include "launch/policy/recovery_log.h"
#include "launch/policy/replica_nodes.h"
#include "launch/policy/restart_policy.h"
#include "launch/policy/run_summary.h"
#include "launch/policy/supervised_replica.h"
#include "launch/policy/supervisor_env.h"

namespace muster::launch {

// Decides when replicas start, restart and die. Each one's ShardGroup deals with its workers. It
// does no I/O of its own. Not thread-safe.
class Supervisor {
 public:
  // `summary` is that of the attempts before, under `--restart all`.
  Supervisor(const RunOptions& options, SupervisorEnv& env, RunSummary summary = {});

  void OnEvent(absl::Time time, const Event& event);

  // Makes up for the events that were lost while the coordinator was out of reach.
  void OnStatus(const JobStatus& job);

  // These two matter only to a replica that spans nodes. Without the coordinator there is no plan.
  void OnPlan(const std::optional<agents::ReplicaPlan>& plan);
  void OnShardLost(const std::string& reason);  // One of its ranks here cannot reach another.

  // The replica with that first rank is to leave, and is not restarted. Safe to repeat.
  void Drain(ReplicaId rank);

  // Fails the job with `error`. Without one it is for a restart of all, after another node's
  // failure.
  void StopAll(const absl::Status& error);

  // These take the rank of one process.
  void OnExit(ReplicaId rank, const Exit& exit);  // Its children have gone too.
  void OnOrphaned(ReplicaId rank);  // Its wrapper has exited, and its program has not.
  void OnStopped(ReplicaId rank);
  void OnContinued(ReplicaId rank);

  // Ends the job with status 128 + `signal`, and passes `forwarded` to the workers.
  void Interrupt(int signal, int forwarded);
  // Only to the processes that handle it.
  void Forward(int signal);

  // Stops and continues the workers that are not stopped already.
  void SuspendWorkers() { SignalAll(SIGSTOP); }
  void ResumeWorkers();
  // This process did not run for a while, so that time says nothing about the workers.
  void OnTimeLost() { resumed_at_ = env_.Now(); }

  // Call it after each batch of the calls above. Returns when it is next due.
  absl::Time Tick();
  bool done() const;
  bool needs_coordinator() const;         // A restart has yet to reach it.
  bool is_joining(ReplicaId rank) const;  // It has reached the coordinator, but taken no step.
  bool awaits_first_quorum() const { return any_connected_ && !any_quorum_; }
  const absl::Status& error() const { return exit_summary_.error(); }

  RunSummary summary() const;

  // Once it is done: settles whether the job has succeeded. `error` fails one that finished.
  JobFolder::Ending Conclude(const absl::Status& error = {});
  // Then logs the end of the job, and returns the exit status. `state` says where that is.
  int Finish(const std::string& state = "");

 private:
  int ReplicaOf(ReplicaId rank) const { return options_.ReplicaOf(rank); }
  int ShardOf(ReplicaId rank) const { return Raw(rank) % options_.ranks_per_replica; }
  SupervisedReplica* Find(ReplicaId rank, LaunchId launch);
  void On(const event::Connected& event);
  void On(const event::Evicted& event);
  void On(const event::QuorumFormed& event);
  void On(const event::Committed& event);
  void On(const event::Left& event);
  void On(const event::RestartAsked& event);
  void On(const event::Finished& event);
  void On(const event::Failed& event);
  void On(const auto& /*event*/) {}

  void Start(SupervisedReplica& replica);
  void KillHung(SupervisedReplica& replica, const std::string& symptom = "hung");
  void SignalAll(int signal);
  absl::Duration ExitTimeout(const SupervisedReplica& replica, const JobStatus& job) const;
  void EndWithOtherNodes(const JobStatus& job);
  void OnPartExit(Exit exit, const JobStatus& job);
  void OnReplicaExit(SupervisedReplica& replica, const Exit& exit, const JobStatus& job);
  void PlanRestart(SupervisedReplica& replica, const Exit& exit, const JobStatus& job);
  void FailBecauseOf(const SupervisedReplica& replica);
  bool GoesOnElsewhere(const JobStatus& job) const;
  void CheckResult(const JobStatus& job);
  void PlanRestartOfAll(const SupervisedReplica& replica, const Exit& exit);
  void CancelRestart(SupervisedReplica& replica);
  void AskToStop(int signal);

  // Each does what is due, and returns when it next has work.
  absl::Time TickReplica(SupervisedReplica& replica);
  absl::Time TickStopped(SupervisedReplica& replica, absl::Time stopped_at);
  absl::Time TickNodes();
  absl::Time AwaitNodes();
  absl::Time TickDrill();
  absl::Time TickJob();
  absl::Time TickEnding();

  const RunOptions options_;
  SupervisorEnv& env_;
  const absl::Time began_;
  std::vector<SupervisedReplica> replicas_;
  std::vector<RestartPolicy> policies_;
  RecoveryLog recoveries_;
  Drill drill_;
  ExitSummary exit_summary_;
  RunSummary summary_;
  std::vector<ReplicaId> missing_;  // At the end: those that did not get there.

  // If this node's only replica spans several.
  std::optional<ReplicaNodes> nodes_;
  std::string shard_lost_;
  std::string awaited_;  // As last logged.
  absl::Time others_ran_at_ = absl::InfinitePast();

  bool any_connected_ = false;
  bool any_quorum_ = false;
  absl::Time resumed_at_ = absl::InfinitePast();

  bool trains_ = false;                        // Some worker of the job has a Replica.
  std::set<ReplicaId> failed_after_training_;  // By their programs' own doing.
  int finished_stages_ = 0;
  bool others_go_on_ = true;  // Other nodes.
  absl::Time next_look_ = absl::InfinitePast();
  std::optional<absl::Time> exits_awaited_since_;

  bool ending_ = false;  // By a failure or a signal.
  bool asked_to_stop_ = false;
  bool asked_to_save_ = false;
  bool kill_now_ = false;
  int last_signal_ = 0;
  absl::Time last_signal_at_;
  absl::Time terminate_at_ = absl::InfiniteFuture();
  absl::Time kill_at_ = absl::InfiniteFuture();
  absl::Time abandon_at_ = absl::InfiniteFuture();
};

// How loudly a node logs an event of the coordinator's. A worker's failure has a line of its own.
LogLevel LevelOf(const Event& event, int own_node);

}  // namespace muster::launch
