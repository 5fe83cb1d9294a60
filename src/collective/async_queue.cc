#include "collective/async_queue.h"

#include <pthread.h>

#include <exception>
#include <new>
#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/time.h"

namespace muster {

class Work::State {
 public:
  explicit State(ProgressEngine& engine) : engine_(engine) {}

  void Finish(absl::Status result) {
    const std::lock_guard lock(mutex_);
    result_ = std::move(result);
    finished_.notify_all();
  }

  absl::Status Wait() {
    std::unique_lock lock(mutex_);
    while (!result_) {
      const absl::Status interrupt = WaitInterruptibly(finished_, lock, absl::InfiniteFuture());
      if (interrupt.ok() || result_) continue;
      // The engine lives for as long as any of its Work is not done.
      engine_.Abort(interrupt);
      finished_.wait(lock, [this] { return result_.has_value(); });
    }
    return *result_;
  }

  bool WaitFor(absl::Duration timeout) {
    const absl::Time deadline = MonotonicNow() + timeout;
    std::unique_lock lock(mutex_);
    while (!result_ && MonotonicNow() < deadline &&
           WaitInterruptibly(finished_, lock, deadline).ok()) {
    }
    return result_.has_value();
  }

 private:
  ProgressEngine& engine_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::optional<absl::Status> result_;
};

Work::Work(std::shared_ptr<State> state) : state_(std::move(state)) {}
Work::Work(Work&&) noexcept = default;

Work& Work::operator=(Work&& other) noexcept {
  const Work replaced(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Work::~Work() { Wait().IgnoreError(); }

bool Work::done() const { return WaitFor(absl::ZeroDuration()); }
absl::Status Work::Wait() const { return state_ != nullptr ? state_->Wait() : absl::OkStatus(); }
bool Work::WaitFor(absl::Duration timeout) const {
  return state_ == nullptr || state_->WaitFor(timeout);
}

AsyncQueue::AsyncQueue(ProgressEngine& engine) : engine_(engine) {}

AsyncQueue::~AsyncQueue() {
  if (!thread_.joinable()) return;
  if (unfinished_ != 0) {
    engine_.Abort(absl::CancelledError("the communicator was closed before its calls were done"));
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Work AsyncQueue::Start(std::function<absl::Status()> calls) {
  try {
    if (!thread_.joinable()) thread_ = std::thread([this] { Run(); });
  } catch (const std::system_error& error) {
    return Done(engine_.GiveUp(absl::ResourceExhaustedError(
        absl::StrCat("cannot start a thread for asynchronous calls: ", error.what()))));
  }
  last_ = std::make_shared<Work::State>(engine_);
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back({std::move(calls), last_});
    ++unfinished_;
  }
  changed_.notify_one();
  return Work(last_);
}

Work AsyncQueue::Done(absl::Status result) {
  auto state = std::make_shared<Work::State>(engine_);
  state->Finish(std::move(result));
  return Work(std::move(state));
}

void AsyncQueue::AwaitLast() { std::exchange(last_, nullptr)->Wait().IgnoreError(); }

// On this thread nobody else could catch it.
absl::Status AsyncQueue::Perform(const std::function<absl::Status()>& calls) {
  try {
    return calls();
  } catch (const std::bad_alloc&) {
    return engine_.GiveUp(absl::ResourceExhaustedError("out of memory"));
  } catch (const std::exception& error) {
    return engine_.GiveUp(
        absl::UnknownError(absl::StrCat("an asynchronous call threw: ", error.what())));
  }
}

void AsyncQueue::Run() {
  pthread_setname_np(pthread_self(), "muster-work");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    absl::Status result = Perform(std::exchange(task.calls, nullptr));
    // First, or a communicator that is destroyed right after Wait() would count as aborted.
    --unfinished_;
    task.state->Finish(std::move(result));
    lock.lock();
  }
}

}  // namespace muster
