#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "launch/policy/supervisor_env.h"
#include "protocol/status/recovery_tracker.h"

namespace muster::launch {

// Logs each failure of this node's replicas in one line, with the time of each phase.
// Give it only events about each replica's latest start. A replica goes by its first rank.
class RecoveryLog {
 public:
  struct Failure {
    std::string what;  // "was killed by SIGKILL"
    absl::Time began;
    std::optional<absl::Time> detected;  // For a stop or a hang.
    int shard = 0;                       // Which rank of the replica it was.
    bool orderly = false;  // It left between two steps, which is no warning and is not counted.
  };

  explicit RecoveryLog(SupervisorEnv& env) : env_(env) {}

  void OnFailure(ReplicaId rank, Failure failure);
  // If no worker has ever `connected`, nothing more may be heard of this one.
  void OnStart(ReplicaId rank, bool connected);
  void OnEvent(absl::Time time, const Event& event);

  // Logs the rank's open failure, if it has one, with an `outcome` such as "was not restarted".
  void Close(ReplicaId rank, absl::string_view outcome);

  // Announces slow recoveries, and returns when to call again.
  absl::Time Tick();

  int failures() const { return failures_; }
  int heals() const { return heals_; }  // But for those that only begin the job.

 private:
  struct Open {
    Failure failure;
    std::int64_t reported_step = 0;  // Lags by up to a heartbeat.
    bool rolled_back = false;        // The job had no survivor.
    bool announced = false;
    std::optional<absl::Duration> restarted_after;  // The failure's detection.
  };

  void LogLine(const status::Timeline& timeline, absl::string_view outcome) const;

  SupervisorEnv& env_;
  status::RecoveryTracker tracker_;
  std::map<ReplicaId, Open> open_;
  bool fresh_ = true;  // The last quorum's state.
  int failures_ = 0;
  int heals_ = 0;
};

}  // namespace muster::launch
