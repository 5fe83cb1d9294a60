#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "launch/policy/supervisor_env.h"

namespace muster::launch {

// Follows each failure to its end, and logs it in one line with the time of each phase.
// Give it only events about each replica's latest start. A replica goes by its first rank.
class RecoveryLog {
 public:
  // A recovery that takes longer than this is announced while it goes on.
  static constexpr absl::Duration kSlowRecovery = absl::Seconds(3);

  struct Failure {
    std::string what;  // "was killed by SIGKILL"
    absl::Time began;
    std::optional<absl::Time> detected;  // For a stop or a hang.
    int shard = 0;                       // Which rank of the replica it was.
    bool orderly = false;  // It left between two steps, which is no warning and is not counted.
  };

  RecoveryLog(int first_rank, int workers, SupervisorEnv& env)
      : env_(env), first_rank_(first_rank), ranks_(workers) {}

  void OnFailure(ReplicaId rank, Failure failure);
  void OnStart(ReplicaId rank);
  void OnEvent(absl::Time time, const Event& event);

  // Logs the rank's open failure, if it has one, with an `outcome` such as "was not restarted".
  void Close(ReplicaId rank, absl::string_view outcome);

  // Announces slow recoveries, and returns when to call again.
  absl::Time Tick();

  int failures() const { return failures_; }
  int heals() const { return heals_; }  // But for those that only begin the job.

 private:
  // The survivors may have gone on before the exit is seen, so this is kept for every rank.
  struct Timeline {
    QuorumId quorum = {};  // The last that it was in before the failure.
    std::optional<absl::Time> quorum_broke;
    std::optional<std::int64_t> step;  // From the first quorum after that one.
    std::optional<absl::Time> survivors_resumed;

    std::optional<Failure> failure;
    std::int64_t reported_step = 0;  // Lags by up to a heartbeat.
    bool announced = false;
    std::optional<absl::Time> restarted;
    std::optional<absl::Time> connected;
    std::optional<absl::Time> joined;
    std::optional<absl::Time> healed;
    event::Healed heal;
    std::optional<absl::Time> committed;
  };

  Timeline* Find(ReplicaId rank);
  void On(absl::Time time, const event::Connected& event);
  void On(absl::Time time, const event::QuorumBroken& event);
  void On(absl::Time time, const event::QuorumFormed& event);
  void On(absl::Time time, const event::Healed& event);
  void On(absl::Time time, const event::Committed& event);
  void On(absl::Time /*time*/, const auto& /*event*/) {}

  static std::string Phases(const Timeline& timeline, const Failure& failure);
  void LogLine(ReplicaId rank, const Failure& failure, absl::string_view outcome) const;

  SupervisorEnv& env_;
  int first_rank_;
  std::vector<Timeline> ranks_;
  bool any_connected_ = false;
  bool fresh_ = true;  // The last quorum's state.
  QuorumId committed_quorum_ = {};
  int failures_ = 0;
  int heals_ = 0;
};

}  // namespace muster::launch
