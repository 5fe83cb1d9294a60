#pragma once

#include <absl/status/status.h>

namespace muster {

// While one of these exists, CheckNotForked() fails in every child that the process forks.
class CoordinatorUse {
 public:
  CoordinatorUse();
  CoordinatorUse(const CoordinatorUse&) = delete;
  CoordinatorUse& operator=(const CoordinatorUse&) = delete;
  ~CoordinatorUse();
};

// Such a child would take its parent's rank, and may lack a thread that held a lock at the fork.
absl::Status CheckNotForked();

// The FailedPrecondition that it gives.
absl::Status ForkedError();

}  // namespace muster
