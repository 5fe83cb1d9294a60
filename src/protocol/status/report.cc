#include "protocol/status/report.h"

#include <algorithm>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/text.h"
#include "base/time.h"

namespace muster::status {
namespace {

// Zero if no member has timed a step. Of two, it is the quicker.
absl::Duration MedianOwnTime(const JobStatus& job) {
  std::vector<absl::Duration> times;
  for (const ReplicaStatus& replica : job.replicas) {
    if (IsWorking(replica)) times.push_back(replica.own_time);
  }
  if (times.empty()) return {};
  const auto middle = times.begin() + (std::ssize(times) - 1) / 2;
  std::ranges::nth_element(times, middle);
  return *middle;
}

// Names the members for which `lag` is over `limit`.
void AddDelay(const JobStatus& job, absl::Duration ReplicaStatus::* lag, absl::Duration limit,
              const char* symptom, std::vector<std::string>& waits) {
  std::vector<ReplicaId> ranks;
  absl::Duration least = absl::InfiniteDuration();
  for (const ReplicaStatus& replica : job.replicas) {
    if (!replica.in_quorum || replica.*lag <= limit) continue;
    ranks.push_back(replica.replica);
    least = std::min(least, replica.*lag);
  }
  if (ranks.empty()) return;
  waits.push_back(absl::StrFormat("waiting for %s, %s for %s", HumanRanks(ranks), symptom,
                                  HumanDuration(absl::Trunc(least, absl::Milliseconds(100)))));
}

}  // namespace

bool IsWorking(const ReplicaStatus& replica) {
  return replica.in_quorum && !replica.spare && replica.own_time > absl::ZeroDuration();
}

std::vector<Straggler> Stragglers(const JobStatus& job) {
  constexpr double kLeastSlowdown = 1.5;
  constexpr absl::Duration kLeastDelay = absl::Milliseconds(5);  // Less is the scheduler's noise.
  const absl::Duration median = MedianOwnTime(job);
  std::vector<Straggler> stragglers;
  for (const ReplicaStatus& replica : job.replicas) {
    if (!IsWorking(replica) || replica.own_time - median < kLeastDelay) continue;
    const double slowdown = absl::FDivDuration(replica.own_time, median);
    if (slowdown >= kLeastSlowdown) stragglers.push_back({replica.replica, slowdown});
  }
  std::ranges::sort(stragglers, {},
                    [](const Straggler& one) { return std::pair(-one.slowdown, one.replica); });
  return stragglers;
}

std::vector<std::string> Waits(const Report& report) {
  const JobStatus& job = report.job;
  std::vector<std::string> waits = report.store.waits;
  if (!report.hosts_waiting.empty()) waits.push_back(report.hosts_waiting);
  // Until a replica comes, the job may be one that has none.
  if (job.replicas.empty() || job.finished || !job.failure.ok()) return waits;
  if (!job.waiting.empty()) waits.push_back(job.waiting);
  // A member has five heartbeats for each timeout.
  AddDelay(job, &ReplicaStatus::heard_ago, report.heartbeat_timeout * 0.4, "silent", waits);
  AddDelay(job, &ReplicaStatus::in_program_for, std::max(absl::Seconds(2), 2 * MedianOwnTime(job)),
           "in the program's own code", waits);
  return waits;
}

std::string OfTotal(const JobStatus& job) {
  const bool is_known = job.total_steps > 0 && job.total_steps < kMaxSteps;
  return is_known ? absl::StrFormat(" of %d", job.total_steps) : "";
}

}  // namespace muster::status
