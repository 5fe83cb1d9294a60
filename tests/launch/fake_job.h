#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

#include "base/log.h"
#include "launch/policy/supervisor.h"

namespace muster::launch {

// A supervisor whose clock, processes and coordinator are played by the test.
class FakeJob final : public SupervisorEnv {
 public:
  explicit FakeJob(int workers, RunOptions options = {})
      : launches_((options.node + 1) * workers),
        last_launch_(1000 * options.node),
        supervisor(WithWorkers(std::move(options), workers), *this) {
    Tick();
    Take();
  }

  // What the supervisor has done since the last call: "start 0", "SIGKILL 1", "confirm 1 restart".
  std::vector<std::string> Take() { return std::exchange(actions_, {}); }

  // Wakes the supervisor only when it has asked to be woken.
  void Advance(absl::Duration duration) {
    const absl::Time end = now_ + duration;
    while (wake_at_ <= end && !supervisor.done()) {
      now_ = std::max(now_, wake_at_);
      Tick();
    }
    now_ = end;
  }

  void Tick() { wake_at_ = supervisor.Tick(); }

  void Send(const Event& event) {
    supervisor.OnEvent(now_, event);
    Tick();
  }

  void End(int rank, const Exit& exit) {
    supervisor.OnExit(ReplicaId{rank}, exit);
    Tick();
  }

  void Stop(int rank) {
    supervisor.OnStopped(ReplicaId{rank});
    Tick();
  }

  void Connect(int rank) {
    for (int next = static_cast<int>(status.replicas.size()); next <= rank; ++next) {
      status.replicas.push_back({.replica = ReplicaId{next}});
    }
    status.replicas[rank] = {.replica = ReplicaId{rank}, .launch = launch(rank), .connected = true};
    Send(event::Connected{ReplicaId{rank}, launch(rank)});
  }

  void Form(const std::vector<int>& ranks) {
    status.quorum = QuorumId{Raw(status.quorum) + 1};
    event::QuorumFormed formed = {.quorum = status.quorum, .step = status.step};
    for (const int rank : ranks) formed.members.push_back(ReplicaId{rank});
    Send(formed);
  }

  void Commit(const std::vector<int>& ranks) {
    ++status.step;
    for (const int rank : ranks) {
      status.replicas[rank].holds_state = true;
      Send(event::Committed{ReplicaId{rank}, launch(rank), status.quorum, status.step});
    }
  }

  // The ranks connect if they have not, form a quorum and commit a step.
  void Train(const std::vector<int>& ranks) {
    for (const int rank : ranks) {
      if (rank >= std::ssize(status.replicas) || status.replicas[rank].launch != launch(rank)) {
        Connect(rank);
      }
    }
    Form(ranks);
    Commit(ranks);
  }

  void FinishWith(const std::vector<int>& ranks) {
    status.finished = true;
    for (ReplicaStatus& replica : status.replicas) replica.holds_state = false;
    for (const int rank : ranks) status.replicas[rank].ended_normally = true;
    Send(event::Finished{status.step});
  }

  int Finish() {
    supervisor.Conclude();
    return supervisor.Finish();
  }

  LaunchId launch(int rank) const { return launches_[rank]; }

  absl::Time Now() override { return now_; }
  JobStatus Status() override { return status; }

  void Log(LogLevel level, std::string message) override {
    if (level != LogDebug) log.push_back(message);
    if (level == LogWarning) warnings.push_back(std::move(message));
  }

  absl::StatusOr<LaunchId> Start(ReplicaId rank) override {
    if (!start_error.ok() && Raw(rank) >= first_that_cannot_start) return start_error;
    actions_.push_back(absl::StrCat("start ", Raw(rank)));
    return launches_[Raw(rank)] = LaunchId{++last_launch_};
  }

  void Signal(ReplicaId rank, int signal) override {
    actions_.push_back(absl::StrCat(SignalName(signal), " ", Raw(rank)));
  }

  void StopProgram(ReplicaId rank, int signal) override { Signal(rank, signal); }

  bool SignalHandlers(ReplicaId rank, int signal) override {
    if (handles_signals) Signal(rank, signal);
    return handles_signals;
  }

  bool AskToSave() override {
    if (in_loop) actions_.emplace_back("ask to save");
    return in_loop;
  }

  absl::Time SavingAt() override { return saving_at; }

  bool IsDying(ReplicaId rank) override { return dying.contains(Raw(rank)); }

  void ConfirmExit(ReplicaId rank, LaunchId /*launch*/, bool restarting) override {
    actions_.push_back(absl::StrCat("confirm ", Raw(rank), restarting ? " restart" : " final"));
  }

  void ReportPart(const agents::ReplicaPart& reported) override { part = reported; }

  absl::Status RestartAll(const std::string& reason) override {
    actions_.push_back("restart all: " + reason);
    return absl::OkStatus();
  }

 private:
  static RunOptions WithWorkers(RunOptions options, int workers) {
    options.workers = workers;
    return options;
  }

  absl::Time now_;
  absl::Time wake_at_;
  std::vector<LaunchId> launches_;
  std::uint64_t last_launch_;
  std::vector<std::string> actions_;

 public:
  JobStatus status;
  agents::ReplicaPart part;
  absl::Status start_error;
  int first_that_cannot_start = 0;
  std::set<int> dying;
  bool handles_signals = false;
  bool in_loop = false;
  absl::Time saving_at = absl::InfinitePast();
  std::vector<std::string> log;
  std::vector<std::string> warnings;
  Supervisor supervisor;  // Last, as it calls the rest while it is constructed.
};

}  // namespace muster::launch
