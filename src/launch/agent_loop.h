#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/failure_detector.h"
#include "base/log_appender.h"
#include "base/posix.h"
#include "base/time.h"
#include "coordinator/server/coordinator_daemon.h"
#include "launch/agent_client.h"
#include "launch/job_folder.h"
#include "launch/node_placement.h"
#include "launch/output/console.h"
#include "launch/output/output_forwarder.h"
#include "launch/policy/supervisor.h"
#include "launch/process/child_processes.h"
#include "launch/process/programs.h"
#include "launch/process/reserved_port.h"
#include "launch/process/signals.h"
#include "launch/process/standbys.h"
#include "net/local_jobs.h"

namespace muster::launch {

// The event loop: it connects a Supervisor to processes, signals, output and the coordinator.
class AgentLoop final : public SupervisorEnv {
 public:
  AgentLoop(RunOptions options, NodePlacement placement, SignalReader signals, UniqueFd wake,
            std::unique_ptr<ChildProcesses> children, Programs programs);

  // Starts the coordinator, if this node has one, and calls it.
  absl::Status Connect(CoordinatorDaemon::Options daemon_options);
  int Run();  // Returns the exit status.

  absl::Time Now() override { return MonotonicNow(); }
  void Log(LogLevel level, std::string message) override {
    if (level != LogDebug) last_line_ = message;
    console_.Log(level, std::move(message));
  }
  absl::StatusOr<LaunchId> Start(ReplicaId rank) override;
  void Signal(ReplicaId rank, int signal) override { children_->Signal(Local(rank), signal); }
  bool IsDying(ReplicaId rank) override { return children_->IsDying(Local(rank)); }
  void StopProgram(ReplicaId rank, int signal) override;
  bool SignalHandlers(ReplicaId rank, int signal) override;
  bool AskToSave() override { return programs_.AskToSave(); }
  absl::Time SavingAt() override { return programs_.saving_at(); }
  JobStatus Status() override { return client_->job(); }
  void ConfirmExit(ReplicaId rank, LaunchId launch, bool restarting) override;
  void ReportPart(const agents::ReplicaPart& part) override;
  absl::Status RestartAll(const std::string& reason) override {
    return BeginRestart(attempt_ + 1, reason);
  }

 private:
  ReplicaId Local(ReplicaId rank) const { return ReplicaId{options_.LocalRank(rank)}; }
  bool others_depend_on_it() const {
    return options_.restart_all || options_.shape().spans_nodes();
  }

  // While workers run.
  Standbys::Variables VariablesOf(ReplicaId rank, int attempt) const;
  void Supervise(Supervisor& supervisor);
  void Wait(absl::Time deadline);
  void HandleSignals(Supervisor& supervisor);
  void HandleChanges(Supervisor& supervisor, FailureDetector& pauses);
  std::optional<int> NextEndingSignal();
  bool NoteOutputError();
  void CopyToLog(ReplicaId local_rank, const std::string& lines);
  int Flush(int status);

  // With the coordinator and the other nodes.
  absl::Status StartCoordinator(CoordinatorDaemon::Options daemon_options);
  absl::Status Register();
  absl::StatusOr<int> RunAttempts();
  absl::Status AwaitStart();
  absl::Status AwaitOtherNodes();
  void AwaitResult();
  bool HaveAllNodesEndedCleanly();
  absl::Status FollowRestart(const agents::Plan& plan);
  absl::Status BeginRestart(int attempt, const std::string& reason);
  void FollowCoordinator(Supervisor& supervisor, const AgentClient::Updates& updates);
  absl::Status CheckTimeouts(const Supervisor& supervisor, const AgentClient::State& state);
  void WatchCoordinator();
  absl::Status Await(absl::Duration timeout, const std::function<std::string()>& waiting_for);
  void Report(agents::Stage stage, const std::string& reason = "");
  std::string OwnAddress(const ReservedPort& port) const;
  std::optional<HostPort> ToDial(const std::string& address) const;
  void Linger(int status);

  RunOptions options_;
  NodePlacement placement_;
  SignalReader signals_;
  UniqueFd wake_;
  std::unique_ptr<ChildProcesses> children_;
  Programs programs_;
  JobFolder folder_;
  Console console_;
  std::optional<LogAppender> logs_;
  OutputForwarder forwarder_;
  Standbys standbys_;
  const absl::Time began_ = MonotonicNow();
  int interrupted_by_ = 0;  // A signal.
  int out_error_ = 0;
  std::string last_line_;

  int attempt_ = 0;
  bool restarting_all_ = false;
  std::vector<int> starts_;  // By local rank.
  bool told_of_threads_ = false;
  ReservedPort job_port_;
  std::optional<HostPort> master_;
  std::vector<ReservedPort> replica_ports_;
  agents::AgentHeartbeat heartbeat_;
  agents::ReplicaPlan replica_plan_;  // The one that the supervisor has.
  bool outage_logged_ = false;
  bool daemon_failed_ = false;

  std::unique_ptr<CoordinatorDaemon> daemon_;
  std::optional<AgentClient> client_;
  std::optional<JobListing> listing_;  // Unless its own coordinator stands for the job.
};

}  // namespace muster::launch
