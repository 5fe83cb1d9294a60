#pragma once

#include <algorithm>
#include <utility>

#include <absl/time/time.h>

namespace muster {

// Says when a peer has been silent for too long. Time in which this process did not run, as after
// Ctrl-Z, is not held against a peer: silence counts from when the peer was last heard or this
// process resumed, whichever is later. It has no clock, and `now` must never decrease.
class FailureDetector {
 public:
  explicit FailureDetector(absl::Duration timeout) : timeout_(timeout) {}

  // While it watches a peer, the owner calls NoteRunning() at least this often.
  absl::Duration check_interval() const { return timeout_ / 4; }

  // A gap of over two intervals since the last call was a pause. Returns its length, or zero.
  absl::Duration NoteRunning(absl::Time now) {
    const absl::Duration gap = now - std::exchange(last_running_, now);
    if (gap <= 2 * check_interval()) return absl::ZeroDuration();
    resumed_at_ = now;
    return gap;
  }

  absl::Time SilentSince(absl::Time last_heard) const { return std::max(last_heard, resumed_at_); }

  // When the peer counts as failed, unless it is heard from again.
  absl::Time Deadline(absl::Time last_heard) const { return SilentSince(last_heard) + timeout_; }

 private:
  absl::Duration timeout_;
  absl::Time last_running_ = absl::InfiniteFuture();
  absl::Time resumed_at_ = absl::InfinitePast();
};

}  // namespace muster
