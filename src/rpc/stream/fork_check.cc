#include "rpc/stream/fork_check.h"

#include <pthread.h>

#include <atomic>

namespace muster {
namespace {

std::atomic<int> uses = 0;
std::atomic<bool> inherited = false;

}  // namespace

CoordinatorUse::CoordinatorUse() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { inherited = inherited || uses > 0; });
  ++uses;
}

CoordinatorUse::~CoordinatorUse() { --uses; }

absl::Status CheckNotForked() { return inherited ? ForkedError() : absl::OkStatus(); }

absl::Status ForkedError() {
  return absl::FailedPreconditionError(
      "this process was forked from one that was using a coordinator, so it cannot use one; fork "
      "first, or start it afresh (in Python, with the \"spawn\" start method)");
}

}  // namespace muster
