#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>

namespace muster {

struct QuorumOptions {
  // The first quorum waits for ranks 0 .. expected_replicas-1, so this counts processes even if a
  // replica has several. Zero takes the largest world size that a replica reports.
  int expected_replicas = 0;
  int min_replicas = 1;
  int max_replicas = 0;      // Members beyond so many are spares. Zero means no limit.
  bool shrink_only = false;  // Only the members of the first quorum may be in a later one.

  // How long a later quorum waits for a member that is alive but has not joined.
  absl::Duration join_timeout = absl::Minutes(1);
  absl::Duration heartbeat_timeout = absl::Seconds(5);
  // How long a member may stay in the program's own code without a call to Muster.
  absl::Duration step_timeout = absl::Minutes(10);
  // The silence after which the holders of the newest state count as dead.
  absl::Duration rollback_after = absl::InfiniteDuration();

  // Beyond so many replicas, members relay the list of a quorum, and the coordinator pauses between
  // decisions in proportion to the work that each takes. Only tests change these two.
  int largest_small_job = 64;
  absl::Duration pause_per_replica = absl::Microseconds(1);

  bool IsSpare(int position) const { return max_replicas > 0 && position >= max_replicas; }

  bool operator==(const QuorumOptions&) const = default;

  // InvalidArgument: the message names the flag.
  absl::Status Validate() const;
};

}  // namespace muster
