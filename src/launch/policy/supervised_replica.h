#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/time/time.h>

#include "base/ids.h"
#include "launch/policy/recovery_log.h"
#include "launch/policy/shard_group.h"
#include "protocol/quorum/events.h"

namespace muster::launch {

// What the supervisor knows of a replica's latest start.
struct SupervisedReplica {
  enum class Phase : std::uint8_t {
    kDue,
    kRunning,
    kBackingOff,  // It keeps failing, and the job does not wait for its next start.
    kDone,
  };

  ReplicaId rank = {};  // Its first shard's, as is `launch`.
  ShardGroup shards;
  Phase phase = Phase::kDue;
  absl::Time start_at = absl::InfinitePast();  // When it is due, or when it started.
  LaunchId launch = {};

  bool connected = false;
  bool joined = false;  // It has been in a quorum, so it may hold state that no other does.
  bool committed = false;
  std::optional<absl::Time> left_at;  // When the coordinator let it go, at its own wish.

  bool drilled = false;
  bool drained = false;  // An operator has asked it to leave for good.
  bool restart_asked = false;
  bool killed = false;  // By the supervisor.
  std::string symptom;  // For which it was.
  absl::Time kill_at = absl::InfiniteFuture();
  int stages_seen = 0;  // Up to the last in which the coordinator has heard from it.
  absl::Time absent_since = absl::InfiniteFuture();  // From the stage that the job is at.

  // Once it has exited.
  Exit exit;
  int stages = 0;             // Those whose final state it had.
  std::string limit_reached;  // Why it is backing off.

  void Kill() {
    killed = true;
    kill_at = absl::InfiniteFuture();
    shards.Kill();
  }

  bool running() const { return phase == Phase::kRunning; }
  bool is_active() const { return running() || phase == Phase::kDue; }
  bool alive() const { return running() && !killed && !shards.failed_at(); }
  bool healthy() const {
    return alive() && !shards.stopped() && !drilled && !drained && !restart_asked;
  }
};

// The coordinator's view of this very start; all false if it has made no contact.
ReplicaStatus StatusOf(const SupervisedReplica& replica, const JobStatus& job);

// Whether the job's state would outlive `replica` on this node. `replicas` are all of this node's.
bool AnotherHoldsState(const SupervisedReplica& replica,
                       std::span<const SupervisedReplica> replicas, const JobStatus& job);

// For the log: how a replica ended, and what is wrong with one that is about to be killed.
RecoveryLog::Failure FailureOf(const SupervisedReplica& replica, const Exit& exit, absl::Time now);
RecoveryLog::Failure HangOf(const SupervisedReplica& replica, const std::string& symptom,
                            absl::Time now);

}  // namespace muster::launch
