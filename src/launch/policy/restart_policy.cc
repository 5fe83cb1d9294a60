#include "launch/policy/restart_policy.h"

#include <utility>

#include <absl/strings/str_format.h>

namespace muster::launch {

void RestartPolicy::OnCommit() {
  committed_ = true;
  starts_without_commit_ = 0;
  failed_after_loop_ = false;
  delays_.Reset();
  long_delays_.Reset();
  next_delay_ = absl::ZeroDuration();
}

absl::StatusOr<absl::Duration> RestartPolicy::OnFailure(bool after_loop) {
  if (!std::exchange(committed_, false)) ++starts_without_commit_;
  if (max_restarts_ && restarts_ >= *max_restarts_) {
    return absl::AbortedError(
        absl::StrFormat("has no restarts left (--max-restarts is %d)", *max_restarts_));
  }
  if (!max_restarts_ && starts_without_commit_ >= kMaxStartsWithoutCommit) {
    return absl::AbortedError(absl::StrFormat(
        "has failed %d times in a row without committing a step", starts_without_commit_));
  }
  // What follows a loop may take long, and is no likelier to work the third time.
  if (after_loop && std::exchange(failed_after_loop_, true)) {
    return absl::AbortedError("has failed twice after its last step");
  }
  ++restarts_;
  return std::exchange(next_delay_, delays_.Next());
}

}  // namespace muster::launch
