#include "protocol/status/delay_watch.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "protocol/status/report.h"

namespace muster::status {

Delay DelayWatch::Note(absl::Time now, const JobStatus& job) {
  // So that one which comes and goes does not fill the log.
  constexpr absl::Duration kTimeToForget = absl::Minutes(10);
  Delay delay;
  if (job.finished || !job.failure.ok()) return delay;
  absl::Duration total;
  absl::Duration longest;
  int working = 0;
  for (const ReplicaStatus& replica : job.replicas) {
    if (replica.activity == Activity::kStuck) {
      const absl::Time since = now - replica.heard_ago - replica.in_program_for;
      delay.stuck_since = std::min(delay.stuck_since.value_or(since), since);
    }
    if (!IsWorking(replica)) continue;
    ++working;
    total += replica.own_time;
    longest = std::max(longest, replica.own_time);
  }
  const std::vector<Straggler> stragglers = Stragglers(job);
  if (!stragglers.empty()) delay.idle_share = 1 - absl::FDivDuration(total / working, longest);
  for (const auto& [replica, slowdown] : stragglers) {
    Slow& slow = slow_.try_emplace(replica, Slow{now}).first->second;
    slow.seen = now;
    if (now - slow.since >= kTimeToReport && !std::exchange(slow.reported, true))
      delay.events.emplace_back(event::Straggling{replica, std::llround(100 * slowdown)});
  }
  absl::erase_if(slow_, [&](const auto& entry) {
    const Slow& slow = entry.second;
    return now - slow.seen > (slow.reported ? kTimeToForget : absl::ZeroDuration());
  });
  return delay;
}

}  // namespace muster::status
