#pragma once

#include <cstdint>
#include <optional>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/wait.h"

namespace muster::launch {

// Decides whether and when one replica starts again.
class RestartPolicy {
 public:
  static constexpr int kMaxStartsWithoutCommit = 5;

  explicit RestartPolicy(std::optional<int> max_restarts) : max_restarts_(max_restarts) {}

  void OnCommit();

  // The delay before the next start, or an error that says which limit was reached.
  // `after_loop`: it had the job's final state, and its program then failed by itself.
  absl::StatusOr<absl::Duration> OnFailure(bool after_loop = false);

  // After such an error, if the job can go on without it: when it is tried again.
  absl::Duration NextLongDelay() { return long_delays_.Next(); }

 private:
  std::optional<int> max_restarts_;
  std::int64_t restarts_ = 0;
  std::int64_t starts_without_commit_ = 0;  // In a row, that failed before they committed.
  bool committed_ = false;                  // Since the last failure.
  bool failed_after_loop_ = false;
  absl::Duration next_delay_;
  Backoff delays_{absl::Milliseconds(100), absl::Seconds(5)};
  Backoff long_delays_{absl::Seconds(5), absl::Minutes(5)};
};

}  // namespace muster::launch
