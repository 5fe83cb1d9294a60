#include "launch/policy/supervised_replica.h"

#include <algorithm>
#include <csignal>
#include <utility>

namespace muster::launch {

ReplicaStatus StatusOf(const SupervisedReplica& replica, const JobStatus& job) {
  const auto found =
      std::ranges::lower_bound(job.replicas, replica.rank, {}, &ReplicaStatus::replica);
  const bool same = found != job.replicas.end() && found->replica == replica.rank &&
                    found->launch == replica.launch;
  return same ? *found : ReplicaStatus{};
}

bool AnotherHoldsState(const SupervisedReplica& replica,
                       std::span<const SupervisedReplica> replicas, const JobStatus& job) {
  // The coordinator takes a heartbeat timeout to notice a stop, so its word alone is not enough.
  return std::ranges::any_of(replicas, [&](const SupervisedReplica& other) {
    if (other.rank == replica.rank || !other.healthy()) return false;
    const ReplicaStatus status = StatusOf(other, job);
    return status.holds_state || status.ended_normally;
  });
}

RecoveryLog::Failure FailureOf(const SupervisedReplica& replica, const Exit& exit, absl::Time now) {
  if (replica.left_at && (exit.fatal_signal() == SIGTERM || exit.symptom == kLeftWithHost)) {
    return {.what = exit.symptom == kLeftWithHost ? kLeftWithHost : "left on SIGTERM",
            .began = *replica.left_at,
            .shard = exit.shard,
            .orderly = true};
  }
  RecoveryLog::Failure failure = {.what = DescribeExit(exit),
                                  .began = replica.shards.failed_at().value_or(now),
                                  .shard = exit.shard};
  // Its siblings gave up on it before the supervisor did.
  if (const std::optional<ShardGroup::Stop> stop = replica.shards.stopped();
      stop && !exit.symptom.empty()) {
    failure.detected = std::exchange(failure.began, stop->since);
  }
  return failure;
}

RecoveryLog::Failure HangOf(const SupervisedReplica& replica, const std::string& symptom,
                            absl::Time now) {
  if (const std::optional<ShardGroup::Stop> stop = replica.shards.stopped()) {
    return {.what = "was stopped", .began = stop->since, .detected = now, .shard = stop->shard};
  }
  // The coordinator hears only the first shard, which may have been waiting for another rank.
  const char* who = replica.shards.size() > 1 ? "or another of its replica " : "";
  return {.what = who + symptom, .began = now, .detected = now};
}

}  // namespace muster::launch
