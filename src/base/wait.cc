#include "base/wait.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"

namespace muster {

absl::StatusOr<bool> WaitReady(std::span<pollfd> entries, absl::Time deadline,
                               const Cancellation* cancellation) {
  std::vector<pollfd> all(entries.begin(), entries.end());
  all.push_back({.fd = cancellation != nullptr ? cancellation->fd() : -1, .events = POLLIN});
  while (true) {
    const int ready = poll(all.data(), all.size(), PollTimeout(WakeBy(deadline)));
    if (ready < 0 && errno != EINTR) return ErrnoError("cannot wait for a connection");
    if (cancellation != nullptr) MUSTER_RETURN_IF_ERROR(cancellation->reason());
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (ready > 0 || MonotonicNow() >= deadline) {
      std::copy_n(all.begin(), entries.size(), entries.begin());
      return ready > 0;
    }
  }
}

bool WaitReadyUninterruptibly(std::span<pollfd> entries, absl::Time deadline) {
  while (true) {
    const int ready = poll(entries.data(), entries.size(), PollTimeout(deadline));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

bool SleepUnlessStopped(const std::stop_token& stop, absl::Duration duration) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(duration),
                                                 [&] { return stop.stop_requested(); });
}

absl::Duration Backoff::Next() { return std::exchange(next_, std::min(2 * next_, longest_)); }

absl::Duration Backoff::NextWithJitter() {
  return Next() * static_cast<int>(512 + (RandomId() % 512)) / 1024;
}

}  // namespace muster
