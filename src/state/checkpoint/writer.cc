#include "state/checkpoint/writer.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <limits>
#include <mutex>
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
#include "state/checkpoint/file_store.h"
#include "state/transfer/snapshot.h"

namespace muster {
namespace {

// So little is copied at once, as it takes less time than to make the files.
constexpr std::uint64_t kSmallState = std::uint64_t{4} << 20U;
// To learn what is unchanged, and so needs no copy, a step may wait this long for the storage.
constexpr absl::Duration kTimeToPlan = absl::Seconds(1);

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
  using Phase = CheckpointFolder::Phase;

  explicit Impl(CheckpointFolder destination) : folder(std::move(destination)) {}

  void Run(const Part& part, const std::shared_ptr<Snapshot>& state, absl::Time started,
           absl::Duration within) {
    pthread_setname_np(pthread_self(), "muster-save");
    const InterruptScope scope([this] { return stopping.load(); });
    const auto observer = [&](Phase next) {
      if (next == Phase::kWriting && within != absl::InfiniteDuration() &&
          state->bytes_to_copy() > kSmallState && CanCopy(*state)) {
        state->CopyAhead(std::max(started + within - MonotonicNow(), absl::ZeroDuration()));
      }
      phase = next;
    };
    std::uint64_t bytes = 0;
    const absl::Status status = Caught([&]() -> absl::Status {
      MUSTER_ASSIGN_OR_RETURN(bytes, folder.Write(part, *state, observer));
      return absl::OkStatus();
    });
    state->Abandon(absl::CancelledError("the write has ended"));
    background = ThreadTime() / std::max(1U, std::thread::hardware_concurrency());
    if (status.ok()) LogWritten(part, bytes, state->image().bytes(), MonotonicNow() - started);
    if (IsStateChanged(status)) overlaps = false;
    Finish(part.id, status);
  }

  void LogWritten(const Part& part, std::uint64_t bytes, std::uint64_t all, absl::Duration took) {
    const bool is_alone = part.writer.count * part.shard.count == 1;
    LogInfo(absl::StrFormat(
        "wrote %sthe checkpoint of step %d, %s%s in %s, to %s",
        part.writer.count > 1 ? "its share of " : "", part.id.step, HumanBytes(bytes),
        bytes < all ? " of " + HumanBytes(all) : "", HumanDuration(took),
        QuotedPath(is_alone ? folder.PathOf(part.id) : folder.path().native())));
  }

  // The program needs room too, and so may each other writer on this host.
  bool CanCopy(const Snapshot& state) const {
    const std::uint64_t bytes = state.bytes_to_copy();
    return bytes <= kSmallState || bytes <= AvailableMemory() / (2 + 2 * folder.shard().count);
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

  void Detach(Snapshot& state) const {
    const absl::Time began = MonotonicNow();
    while (state.bytes_to_copy() > kSmallState) {
      const absl::Duration waited = MonotonicNow() - began;
      const Phase now = phase;
      const bool is_planned =
          now == Phase::kWriting || (now != Phase::kHashing && waited > kTimeToPlan);
      if (is_planned && CanCopy(state)) break;
      const absl::Duration pause =
          std::clamp(waited / 20, absl::Microseconds(200), absl::Milliseconds(100));
      if (const absl::Status error = SleepInterruptibly(pause); !error.ok())
        return state.Abandon(error);
    }
    state.Detach();
  }

  absl::Status AwaitIdle() {
    std::unique_lock lock(mutex);
    while (busy) MUSTER_RETURN_IF_ERROR(WaitInterruptibly(finished, lock, absl::InfiniteFuture()));
    lock.unlock();
    if (thread.joinable()) thread.join();
    return absl::OkStatus();
  }

  const CheckpointFolder folder;
  std::weak_ptr<Snapshot> attached;  // Until the write ends, or needs the program's memory no more.
  std::atomic<Phase> phase = Phase::kPreparing;
  std::atomic<bool> overlaps = true;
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

void CheckpointWriter::Start(const Part& part, const StateImage& state, absl::Duration within) {
  if (forked() || !impl_->AwaitIdle().ok()) return;
  const absl::Time started = MonotonicNow();
  impl_->busy = true;
  impl_->phase = Impl::Phase::kPreparing;
  const bool detaches = !impl_->overlaps || state.bytes() <= kSmallState;
  const absl::Status status = Caught([&] {
    auto snapshot = std::make_shared<Snapshot>(
        state, std::make_shared<MemoryBudget>(std::numeric_limits<std::int64_t>::max()));
    snapshot->Expect(0, 1);
    snapshot->CopyThoseThatChangeInStep();
    if (!detaches) MUSTER_RETURN_IF_ERROR(snapshot->Sample());
    impl_->attached = snapshot;
    impl_->thread =
        std::thread(&Impl::Run, impl_.get(), part, std::move(snapshot), started, within);
    return absl::OkStatus();
  });
  impl_->foreground = MonotonicNow() - started;
  if (!status.ok()) return impl_->Finish(part.id, status);
  if (detaches) Detach();
}

bool CheckpointWriter::reads_state() const { return !forked() && !impl_->attached.expired(); }

void CheckpointWriter::Detach() {
  const auto snapshot = forked() ? nullptr : std::exchange(impl_->attached, {}).lock();
  if (!snapshot) return;
  const absl::Time began = MonotonicNow();
  impl_->Detach(*snapshot);
  impl_->foreground += MonotonicNow() - began;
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
