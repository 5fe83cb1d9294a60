#include "protocol/quorum/options.h"

#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/time.h"

namespace muster {

absl::Status QuorumOptions::Validate() const {
  constexpr absl::Duration kShortest = absl::Milliseconds(50);
  constexpr absl::Duration kLongestHeartbeat = absl::Hours(24);
  if (expected_replicas != 0) {
    MUSTER_RETURN_IF_ERROR(CheckRange("the number of replicas", expected_replicas, 1, kMaxRanks));
  }
  const int most = expected_replicas > 0 ? expected_replicas : kMaxRanks;
  MUSTER_RETURN_IF_ERROR(CheckRange("--min-replicas", min_replicas, 1, most));
  if (max_replicas != 0 && max_replicas < min_replicas) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--max-replicas is %d; it must be at least --min-replicas (%d)",
                        max_replicas, min_replicas));
  }
  if (heartbeat_timeout < kShortest || heartbeat_timeout > kLongestHeartbeat) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--heartbeat-timeout is %s; it must be from %s to %s", HumanDuration(heartbeat_timeout),
        HumanDuration(kShortest), HumanDuration(kLongestHeartbeat)));
  }
  if (join_timeout < absl::ZeroDuration()) {
    return absl::InvalidArgumentError("--join-timeout must not be negative");
  }
  if (step_timeout < kShortest) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--step-timeout is %s; it must be at least %s, or \"never\"",
                        HumanDuration(step_timeout), HumanDuration(kShortest)));
  }
  if (rollback_after < 2 * heartbeat_timeout) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--rollback-after is %s; it must be at least twice the heartbeat timeout of %s",
        HumanDuration(rollback_after), HumanDuration(heartbeat_timeout)));
  }
  return absl::OkStatus();
}

}  // namespace muster
