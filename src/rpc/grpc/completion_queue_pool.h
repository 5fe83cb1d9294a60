#pragma once

#include <cstddef>
#include <deque>

#include <absl/time/time.h>
#include <grpcpp/completion_queue.h>

namespace muster {

// Spreads the calls of one thread over completion queues. Debian builds gRPC with its assertions,
// one of which walks all of a queue's open operations for each that completes: with one queue, a
// round of N streams would cost N squared.
//
// Only one queue can be waited on. While others are in use, they are looked at every millisecond.
class CompletionQueuePool {
 public:
  static constexpr int kCallsPerQueue = 1024;

  explicit CompletionQueuePool(grpc::CompletionQueue& first) : first_(first) {}
  CompletionQueuePool(const CompletionQueuePool&) = delete;
  CompletionQueuePool& operator=(const CompletionQueuePool&) = delete;
  ~CompletionQueuePool();

  // The queue for a new call, which leaves once it has no operation under way.
  grpc::CompletionQueue* Enter();
  void Leave(const grpc::CompletionQueue* queue);

  // As AsyncNext() of the first queue, but it may time out early.
  grpc::CompletionQueue::NextStatus Next(void** tag, bool* ok, absl::Time deadline);

 private:
  struct CountedQueue : grpc::CompletionQueue {
    int calls = 0;
  };

  grpc::CompletionQueue& first_;
  int first_calls_ = 0;
  std::deque<CountedQueue> others_;
  int other_calls_ = 0;
  std::size_t turn_ = 0;  // Whose it is. After the last of the others comes the first.
  absl::Time polled_enough_ = absl::InfinitePast();
};

}  // namespace muster
