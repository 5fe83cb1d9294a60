#include "rpc/grpc/completion_queue_pool.h"

#include <algorithm>

#include "base/time.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {

CompletionQueuePool::~CompletionQueuePool() {
  for (CountedQueue& queue : others_) {
    queue.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue.Next(&tag, &ok);) {
    }
  }
}

grpc::CompletionQueue* CompletionQueuePool::Enter() {
  if (first_calls_ < kCallsPerQueue) {
    ++first_calls_;
    return &first_;
  }
  const auto with_room = std::ranges::find_if(
      others_, [](const CountedQueue& queue) { return queue.calls < kCallsPerQueue; });
  CountedQueue& queue = with_room != others_.end() ? *with_room : others_.emplace_back();
  ++queue.calls;
  ++other_calls_;
  return &queue;
}

void CompletionQueuePool::Leave(const grpc::CompletionQueue* queue) {
  if (queue == &first_) {
    --first_calls_;
    return;
  }
  --std::ranges::find_if(others_, [&](const CountedQueue& other) {
      return &other == queue;
    })->calls;
  --other_calls_;
}

grpc::CompletionQueue::NextStatus CompletionQueuePool::Next(void** tag, bool* ok,
                                                            absl::Time deadline) {
  if (other_calls_ == 0) return first_.AsyncNext(tag, ok, GrpcDeadline(deadline));
  if (turn_ == others_.size() && MonotonicNow() >= polled_enough_) turn_ = 0;
  while (turn_ < others_.size()) {
    CountedQueue& queue = others_[turn_];
    if (queue.calls > 0 && queue.AsyncNext(tag, ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                               grpc::CompletionQueue::GOT_EVENT) {
      return grpc::CompletionQueue::GOT_EVENT;
    }
    if (++turn_ == others_.size()) polled_enough_ = MonotonicNow() + absl::Milliseconds(1);
  }
  return first_.AsyncNext(tag, ok, GrpcDeadline(std::min(deadline, polled_enough_)));
}

}  // namespace muster
