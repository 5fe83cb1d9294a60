#pragma once

#include <algorithm>

#include <absl/time/time.h>

#include "base/interrupt.h"
#include "base/time.h"
#include "base/wait.h"

namespace muster {

// Paces the attempts at something that announces no change.
class RetryDeadline {
 public:
  explicit RetryDeadline(absl::Duration timeout) : timeout_(timeout) {}

  absl::Duration timeout() const { return timeout_; }
  absl::Duration waited() const { return MonotonicNow() - start_; }
  absl::Duration left() const { return std::max(timeout_ - waited(), absl::ZeroDuration()); }

  // Sleeps, longer each time. False when the time is up, or on an interrupt.
  bool Pause() {
    return left() > absl::ZeroDuration() &&
           SleepInterruptibly(std::min(pauses_.Next(), left())).ok();
  }

  // True when the wait is worth a line in the log: after some seconds, and then ever more rarely.
  bool ShouldReport() {
    if (waited() < next_report_) return false;
    next_report_ = 4 * waited();
    return true;
  }

 private:
  absl::Duration timeout_;
  absl::Time start_ = MonotonicNow();
  Backoff pauses_{absl::Milliseconds(1), absl::Milliseconds(250)};
  absl::Duration next_report_ = absl::Seconds(5);
};

}  // namespace muster
