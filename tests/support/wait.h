#pragma once

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include "base/time.h"

namespace muster::test {

// Only a hang takes this long. Tests set the timeouts that must not fire far above it.
inline constexpr absl::Duration kWaitTimeout = absl::Seconds(120);

// Polls a condition that nothing announces. False if it never comes true.
template <typename Condition>
[[nodiscard]] bool Eventually(const Condition& condition) {
  const absl::Time deadline = MonotonicNow() + kWaitTimeout;
  while (!condition()) {
    if (MonotonicNow() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

}  // namespace muster::test
