#include "rpc/grpc/completion_queue_pool.h"

#include <algorithm>

#include "base/time.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {

Lanes::~Lanes() {
  for (Lane& lane : others_) {
    lane.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; lane.Next(&tag, &ok);) {
    }
  }
}

grpc::CompletionQueue* Lanes::Enter() {
  if (first_calls_ < kCallsPerLane) {
    ++first_calls_;
    return &first_;
  }
  const auto roomy =
      std::ranges::find_if(others_, [](const Lane& lane) { return lane.calls < kCallsPerLane; });
  Lane& lane = roomy != others_.end() ? *roomy : others_.emplace_back();
  ++lane.calls;
  ++other_calls_;
  return &lane;
}

void Lanes::Leave(const grpc::CompletionQueue* queue) {
  if (queue == &first_) {
    --first_calls_;
    return;
  }
  --std::ranges::find_if(others_, [&](const Lane& lane) { return &lane == queue; })->calls;
  --other_calls_;
}

grpc::CompletionQueue::NextStatus Lanes::Next(void** tag, bool* ok, absl::Time deadline) {
  if (other_calls_ == 0) return first_.AsyncNext(tag, ok, GrpcDeadline(deadline));
  if (turn_ == others_.size() && MonotonicNow() >= polled_enough_) turn_ = 0;
  while (turn_ < others_.size()) {
    Lane& lane = others_[turn_];
    if (lane.calls > 0 && lane.AsyncNext(tag, ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                              grpc::CompletionQueue::GOT_EVENT) {
      return grpc::CompletionQueue::GOT_EVENT;
    }
    if (++turn_ == others_.size()) polled_enough_ = MonotonicNow() + absl::Milliseconds(1);
  }
  return first_.AsyncNext(tag, ok, GrpcDeadline(std::min(deadline, polled_enough_)));
}

}  // namespace muster
