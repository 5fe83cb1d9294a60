#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include <absl/status/status.h>

#include "collective/transport/progress_engine.h"
#include "muster/work.h"

namespace muster {

// A communicator's own thread, which is started by the first Work and sleeps when there is none.
class AsyncQueue {
 public:
  explicit AsyncQueue(ProgressEngine& engine);
  AsyncQueue(const AsyncQueue&) = delete;
  AsyncQueue& operator=(const AsyncQueue&) = delete;
  ~AsyncQueue();  // Aborts the engine if any Work is not done.

  Work Start(std::function<absl::Status()> calls);
  Work Done(absl::Status result);

  // Waits until all Work is done, so that the engine is the caller's. An interrupt aborts the
  // engine.
  void Settle() {
    if (last_ != nullptr) AwaitLast();
  }

 private:
  struct Task {
    std::function<absl::Status()> calls;
    std::shared_ptr<Work::State> state;
  };

  void Run();
  absl::Status Perform(const std::function<absl::Status()>& calls);
  void AwaitLast();

  ProgressEngine& engine_;
  std::atomic<std::size_t> unfinished_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::shared_ptr<Work::State> last_;  // Until it is waited for. For the owner's thread alone.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace muster
