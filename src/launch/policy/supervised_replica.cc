#include "launch/policy/supervised_replica.h"

#include <algorithm>
#include <csignal>
#include <utility>

namespace muster::launch {

ReplicaStatus StatusOf(const Worker& worker, const JobStatus& job) {
  const auto found =
      std::ranges::lower_bound(job.replicas, worker.rank, {}, &ReplicaStatus::replica);
  const bool same = found != job.replicas.end() && found->replica == worker.rank &&
                    found->launch == worker.launch;
  return same ? *found : ReplicaStatus{};
}

bool AnotherHoldsState(const Worker& worker, std::span<const Worker> workers,
                       const JobStatus& job) {
  // The coordinator takes a heartbeat timeout to notice a stop, so its word alone is not enough.
  return std::ranges::any_of(workers, [&](const Worker& other) {
    if (other.rank == worker.rank || !other.healthy()) return false;
    const ReplicaStatus status = StatusOf(other, job);
    return status.holds_state || status.ended_normally;
  });
}

RecoveryLog::Failure FailureOf(const Worker& worker, const Exit& exit, absl::Time now) {
  if (worker.left_at && exit.fatal_signal() == SIGTERM) {
    return {
        .what = "left on SIGTERM", .began = *worker.left_at, .shard = exit.shard, .orderly = true};
  }
  RecoveryLog::Failure failure = {.what = DescribeExit(exit),
                                  .began = worker.gang.failed_at().value_or(now),
                                  .shard = exit.shard};
  // Its siblings gave up on it before the supervisor did.
  if (const std::optional<Gang::Stop> stop = worker.gang.stopped(); stop && !exit.symptom.empty()) {
    failure.detected = std::exchange(failure.began, stop->since);
  }
  return failure;
}

RecoveryLog::Failure HangOf(const Worker& worker, const std::string& symptom, absl::Time now) {
  if (const std::optional<Gang::Stop> stop = worker.gang.stopped()) {
    return {.what = "was stopped", .began = stop->since, .detected = now, .shard = stop->shard};
  }
  // The coordinator hears only the leader, which may have been waiting for another rank.
  const char* who = worker.gang.size() > 1 ? "or another of its replica " : "";
  return {.what = who + symptom, .began = now, .detected = now};
}

}  // namespace muster::launch
