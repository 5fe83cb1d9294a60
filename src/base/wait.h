#pragma once

#include <poll.h>

#include <span>
#include <stop_token>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/cancellation.h"

namespace muster {

// Whether any entry became ready before `deadline`. One that has passed only looks.
// Fails with the reason of `cancellation`, or on an interrupt, so the caller must hold no lock.
absl::StatusOr<bool> WaitReady(std::span<pollfd> entries, absl::Time deadline,
                               const Cancellation* cancellation = nullptr);

// For a wait that nothing may end but its entries and `deadline`.
bool WaitReadyUninterruptibly(std::span<pollfd> entries, absl::Time deadline);

// False, at once, when `stop` is requested.
bool SleepUnlessStopped(const std::stop_token& stop, absl::Duration duration);

// Whether it is ready now.
inline bool IsReady(pollfd entry) { return poll(&entry, 1, 0) > 0; }

// The pauses between attempts, which double from `first` to `longest`.
class Backoff {
 public:
  Backoff(absl::Duration first, absl::Duration longest) : first_(first), longest_(longest) {}

  absl::Duration Next();
  // From half of Next() to all of it, so that a large job's processes do not retry in step.
  absl::Duration NextWithJitter();
  void Reset() { next_ = first_; }

 private:
  absl::Duration first_;
  absl::Duration longest_;
  absl::Duration next_ = first_;
};

}  // namespace muster
