#pragma once

#include <optional>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "launch/options.h"
#include "launch/policy/exit.h"
#include "launch/policy/supervisor_env.h"

namespace muster::launch {

// This node's processes of one replica, which start and die together. It shows them to the
// supervisor as one replica, and works out which of them was at fault. A shard is a rank less the
// first.
class ShardGroup {
 public:
  // Both references must outlive it.
  ShardGroup(ReplicaId first_rank, const RunOptions& options, SupervisorEnv& env)
      : first_rank_(first_rank),
        options_(&options),
        env_(&env),
        ranks_(options.ranks_per_replica) {}

  // Returns the launch of its first rank. If a later rank cannot start, that is the group's first
  // failure.
  absl::StatusOr<LaunchId> Start();

  void Signal(int signal) const;
  void StopPrograms(int signal) const;  // These two are as SupervisorEnv's.
  bool SignalHandlers(int signal) const;
  void Resume() const;  // Continues the ranks that are not known to be stopped.
  void Kill();
  // The replica has failed. Its ranks have `exit_timeout` from the first call to exit by
  // themselves.
  void Fail(absl::Duration exit_timeout);

  // Returns the replica's exit once all ranks have gone: a clean one, or that of the rank at fault.
  // After a failure, the others have `exit_timeout` to exit by themselves.
  std::optional<Exit> OnExit(int shard, const Exit& exit, absl::Duration exit_timeout);
  int BlameScore(const Exit& exit) const;
  void OnStopped(int shard);
  void OnContinued(int shard);

  // Kills what is due, and returns when to call again.
  absl::Time Tick();

  int size() const { return static_cast<int>(ranks_.size()); }
  bool running(int shard) const { return ranks_[shard].running; }
  std::optional<absl::Time> failed_at() const { return failed_at_; }

  struct Stop {
    int shard = 0;
    absl::Time since;
  };
  std::optional<Stop> stopped() const;  // The rank that has been stopped for longest.

 private:
  struct Rank {
    bool running = false;
    bool killed = false;  // By Kill(), while it was not yet dying of something else.
    std::optional<absl::Time> stopped_at;
  };

  ReplicaId RankOf(int shard) const { return ReplicaId{Raw(first_rank_) + shard}; }

  ReplicaId first_rank_;
  const RunOptions* options_;
  SupervisorEnv* env_;
  std::vector<Rank> ranks_;     // By shard. Those of other nodes never run.
  std::vector<Exit> failures_;  // In the order of their exits.
  std::optional<absl::Time> failed_at_;
  absl::Time kill_at_ = absl::InfiniteFuture();
};

}  // namespace muster::launch
