#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace muster::launch {

// Decides whether and when one rank starts again.
class RestartPolicy {
 public:
  static constexpr int kMaxStartsWithoutCommit = 5;
  static constexpr absl::Duration kFirstBackoff = absl::Milliseconds(100);
  static constexpr absl::Duration kMaxBackoff = absl::Seconds(5);
  static constexpr absl::Duration kLongestQuarantine = absl::Minutes(5);

  explicit RestartPolicy(std::optional<int> max_restarts) : max_restarts_(max_restarts) {}

  void OnCommit();

  // The delay before the next start, or an error that says which limit was reached.
  // `after_loop`: it had the job's final state, and its program then failed by itself.
  absl::StatusOr<absl::Duration> OnFailure(bool after_loop = false);

  // After such an error, if the job can go on without it: when it is tried again.
  absl::Duration NextBench() {
    return std::exchange(bench_, std::min(2 * bench_, kLongestQuarantine));
  }

 private:
  std::optional<int> max_restarts_;
  std::int64_t restarts_ = 0;
  std::int64_t starts_without_commit_ = 0;  // In a row, that failed before they committed.
  bool committed_ = false;                  // Since the last failure.
  bool failed_after_loop_ = false;
  absl::Duration next_delay_;
  absl::Duration bench_ = kMaxBackoff;
};

}  // namespace muster::launch
