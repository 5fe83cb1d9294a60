#pragma once

#include <algorithm>

#include <absl/time/time.h>

#include "base/interrupt.h"
#include "base/time.h"

namespace muster {

// Paces the attempts at something that announces no change.
class RetryDeadline {
 public:
  explicit RetryDeadline(absl::Duration timeout) : timeout_(timeout) {}

  absl::Duration timeout() const { return timeout_; }
  absl::Duration waited() const { return MonotonicNow() - start_; }
  absl::Duration left() const { return std::max(timeout_ - waited(), absl::ZeroDuration()); }

  // Sleeps, a little longer each time. False when the time is up, or on an interrupt.
  bool Pause() {
    if (left() == absl::ZeroDuration()) return false;
    if (!SleepInterruptibly(std::min(pause_, left())).ok()) return false;
    pause_ = std::min(pause_ * 1.5, kLongestPause);
    return true;
  }

  // True when the wait is worth a line in the log: after some seconds, and then ever more rarely.
  bool ShouldReport() {
    if (waited() < next_report_) return false;
    next_report_ = 4 * waited();
    return true;
  }

 private:
  static constexpr absl::Duration kLongestPause = absl::Milliseconds(250);

  absl::Duration timeout_;
  absl::Time start_ = MonotonicNow();
  absl::Duration pause_ = absl::Milliseconds(1);
  absl::Duration next_report_ = absl::Seconds(5);
};

}  // namespace muster
