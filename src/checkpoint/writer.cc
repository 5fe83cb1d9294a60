#include "checkpoint/writer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstring>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "checkpoint/files.h"
#include "muster/interrupt.h"
#include "net/fork_guard.h"

namespace muster {
namespace {

// A copy of a state.
class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot() { Free(); }

  absl::Status Take(const State& state) {
    bytes_ = 0;
    for (const StateBuffer& buffer : state) bytes_ += buffer.array.bytes();
    if (bytes_ > capacity_) MUSTER_RETURN_IF_ERROR(Grow());
    state_ = state;
    auto* next = static_cast<std::byte*>(memory_);
    for (StateBuffer& buffer : state_) {
      if (buffer.array.data == nullptr || buffer.array.bytes() == 0) continue;
      buffer.array.data = std::memcpy(next, buffer.array.data, buffer.array.bytes());
      next += buffer.array.bytes();
    }
    return absl::OkStatus();
  }

  const State& state() const { return state_; }
  std::size_t bytes() const { return bytes_; }

 private:
  absl::Status Grow() {
    Free();
    const std::size_t capacity =
        bytes_ + bytes_ / 64;  // A state's counters and lists grow a little.
    void* memory =
        mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      return absl::ResourceExhaustedError("there is no memory for a copy of the state, " +
                                          HumanBytes(bytes_));
    }
    // While a data loader lives, its share of these pages would double them at the next copy.
    madvise(memory, capacity, MADV_DONTFORK);
    madvise(memory, capacity, MADV_HUGEPAGE);
    memory_ = memory;
    capacity_ = capacity;
    return absl::OkStatus();
  }

  void Free() {
    if (memory_ != nullptr) munmap(std::exchange(memory_, nullptr), std::exchange(capacity_, 0));
  }

  void* memory_ = nullptr;
  std::size_t capacity_ = 0;
  std::size_t bytes_ = 0;
  State state_;
};

// Neither a want of memory nor of threads may end the run.
template <typename Call>
absl::Status Caught(const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    return absl::ResourceExhaustedError(error.what());
  }
}

}  // namespace

struct CheckpointWriter::Impl {
  explicit Impl(CheckpointFolder destination) : folder(std::move(destination)) {}

  void Run(CheckpointId id, absl::Time started) {
    pthread_setname_np(pthread_self(), "muster-save");
    const InterruptScope scope([this] { return stopping.load(); });
    const absl::Status status = Caught([&] { return folder.Write(id, snapshot.state()); });
    if (status.ok()) {
      LogInfo(absl::StrFormat("wrote the checkpoint of step %d, %s in %s, to %s", id.step,
                              HumanBytes(snapshot.bytes()), HumanDuration(MonotonicNow() - started),
                              QuotedPath(folder.PathOf(id))));
    }
    Finish(id, status);
  }

  void Finish(CheckpointId id, const absl::Status& status) {
    if (!status.ok() && !IsInterrupted(status)) {
      LogWarning(absl::StrFormat("the checkpoint of step %d was not written: %s", id.step,
                                 status.message()));
    }
    const std::lock_guard lock(mutex);
    result = status;
    busy = false;
    finished.notify_all();
  }

  absl::Status AwaitIdle() {
    std::unique_lock lock(mutex);
    while (busy) MUSTER_RETURN_IF_ERROR(WaitInterruptibly(finished, lock, absl::InfiniteFuture()));
    lock.unlock();
    if (thread.joinable()) thread.join();
    return absl::OkStatus();
  }

  const CheckpointFolder folder;
  Snapshot snapshot;
  std::thread thread;
  std::atomic<bool> stopping = false;

  std::mutex mutex;
  std::condition_variable finished;
  std::atomic<bool> busy = false;
  absl::Status result;
};

CheckpointWriter::CheckpointWriter(CheckpointFolder folder)
    : generation_(ForkGeneration()), impl_(std::make_unique<Impl>(std::move(folder))) {}

CheckpointWriter::~CheckpointWriter() {
  if (forked()) {
    // The thread and the copy are the parent's.
    [[maybe_unused]] const Impl* leaked = impl_.release();
    return;
  }
  impl_->stopping = true;
  if (impl_->thread.joinable()) impl_->thread.join();
}

bool CheckpointWriter::forked() const { return generation_ != ForkGeneration(); }

bool CheckpointWriter::busy() const { return !forked() && impl_->busy; }

void CheckpointWriter::Start(CheckpointId id, const State& state) {
  if (forked() || !impl_->AwaitIdle().ok()) return;
  const absl::Time started = MonotonicNow();
  impl_->busy = true;
  const absl::Status status = Caught([&] {
    MUSTER_RETURN_IF_ERROR(impl_->snapshot.Take(state));
    impl_->thread = std::thread(&Impl::Run, impl_.get(), id, started);
    return absl::OkStatus();
  });
  if (!status.ok()) impl_->Finish(id, status);
}

absl::Status CheckpointWriter::Wait() {
  if (forked()) return absl::FailedPreconditionError("a forked child writes no checkpoints");
  MUSTER_RETURN_IF_ERROR(impl_->AwaitIdle());
  return impl_->result;
}

}  // namespace muster
