#include "state/checkpoint/writer.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/fork_guard.h"
#include "state/checkpoint/files.h"
#include "state/checkpoint/snapshot.h"

namespace muster {
namespace {

// So little is copied at once, as it takes less time than to make the files.
constexpr std::uint64_t kSmallState = std::uint64_t{4} << 20U;
// A step may wait this long for the disk, and as long again if that sees the end of it.
constexpr absl::Duration kTimeForDisk = absl::Seconds(1);

absl::Duration ThreadTime() {
  timespec used = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return absl::DurationFromTimespec(used);
}

// A lack of memory or of threads must not end the run.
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
    const absl::Status status = Caught([&] { return folder.Write(id, *snapshot); });
    snapshot->Release();
    background = ThreadTime() / std::max(1U, std::thread::hardware_concurrency());
    if (status.ok()) {
      LogInfo(absl::StrFormat("wrote the checkpoint of step %d, %s in %s, to %s", id.step,
                              HumanBytes(snapshot->bytes()),
                              HumanDuration(MonotonicNow() - started),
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

  // Returns once the write has no more use for the program's memory.
  void AwaitState(absl::Time started, Copy copy) {
    while (const std::uint64_t unread = snapshot->unread()) {
      const absl::Duration waited = MonotonicNow() - started;
      const double left = static_cast<double>(unread) / static_cast<double>(snapshot->bytes());
      const bool slow = waited >= kTimeForDisk && waited * left > kTimeForDisk * (1 - left);
      // The program needs room too, and so may each other writer on this host.
      const bool wanted = snapshot->bytes() <= kSmallState ||
                          (slow && unread <= AvailableMemory() / (2 + 2 * folder.shards()));
      if (copy == Copy::kIfQuicker && wanted && snapshot->CopyUnread()) return;
      const absl::Duration pause =
          std::clamp(waited / 20, absl::Microseconds(200), kTimeForDisk / 10);
      if (!SleepInterruptibly(pause).ok()) return snapshot->Release();
    }
  }

  absl::Status AwaitIdle() {
    std::unique_lock lock(mutex);
    while (busy) MUSTER_RETURN_IF_ERROR(WaitInterruptibly(finished, lock, absl::InfiniteFuture()));
    lock.unlock();
    if (thread.joinable()) thread.join();
    return absl::OkStatus();
  }

  const CheckpointFolder folder;
  std::optional<Snapshot> snapshot;
  absl::Duration foreground;
  absl::Duration background;  // The thread's, while it is busy.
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

void CheckpointWriter::Start(CheckpointId id, const State& state, Copy copy) {
  if (forked() || !impl_->AwaitIdle().ok()) return;
  const absl::Time started = MonotonicNow();
  impl_->busy = true;
  const absl::Status status = Caught([&] {
    impl_->snapshot.emplace(state);
    impl_->thread = std::thread(&Impl::Run, impl_.get(), id, started);
    return absl::OkStatus();
  });
  if (!status.ok()) return impl_->Finish(id, status);
  impl_->AwaitState(started, copy);
  impl_->foreground = MonotonicNow() - started;
}

absl::Duration CheckpointWriter::cost() const {
  return impl_->foreground + (busy() ? absl::ZeroDuration() : impl_->background);
}

absl::Status CheckpointWriter::Wait() {
  if (forked()) return absl::FailedPreconditionError("a forked child writes no checkpoints");
  MUSTER_RETURN_IF_ERROR(impl_->AwaitIdle());
  return impl_->result;
}

}  // namespace muster
