#include "state/transfer/served_snapshot.h"

#include <pthread.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"

namespace muster {

ServedSnapshot::ServedSnapshot(StateImage image, std::shared_ptr<MemoryBudget> budget)
    : image_(std::move(image)), blocks_(image_.blocks().size()), copies_(std::move(budget)) {}

void ServedSnapshot::Expect(int stripe, int stripes) {
  for (auto block = static_cast<std::size_t>(stripe); block < blocks_.size(); block += stripes)
    ++blocks_[block].healers;
}

void ServedSnapshot::Preserve(std::span<const std::byte> memory) {
  const auto begin = reinterpret_cast<std::uintptr_t>(memory.data());
  CopyBetween(begin, begin + memory.size());
}

bool ServedSnapshot::Copy(std::size_t index) {
  const std::lock_guard copying(copying_);
  Block& block = blocks_[index];
  if (block.place != kInPlace) return false;
  std::int64_t place = kGone;
  if (block.healers > 0 && error_.ok()) {
    place = static_cast<std::int64_t>(copies_.end());
    if (const absl::Status error = copies_.Append(image_.blocks()[index]); !error.ok()) {
      const std::lock_guard lock(readers_);
      error_ = error;
      place = kGone;
    }
  }
  block.place = place;
  return place != kGone;
}

// It goes from the back, as the transfers go from the front.
void ServedSnapshot::CopyAhead(absl::Duration within) {
  static constexpr absl::Duration kPause = absl::Milliseconds(10);
  const auto is_wanted = [](const Block& block) { return block.healers > 0; };
  copier_ = std::jthread([this, within, left = std::ranges::count_if(blocks_, is_wanted),
                          began = MonotonicNow()](const std::stop_token& stop) mutable {
    pthread_setname_np(pthread_self(), "muster-copy");
    std::size_t index = blocks_.size();
    // A tenth of the time shows how fast the transfers go.
    for (absl::Duration pause = within / 10; index > 0 && SleepUnlessStopped(stop, pause);
         pause = kPause) {
      const auto is_late = [&] { return (MonotonicNow() - began) * left > within * sent_.load(); };
      while (index > 0 && is_late() && !stop.stop_requested()) left -= Copy(--index) ? 1 : 0;
    }
  });
}

void ServedSnapshot::CopyBetween(std::uintptr_t begin, std::uintptr_t end) {
  for (std::size_t index = blocks_.size(); index-- > 0;) {
    const std::span<const std::byte> bytes = image_.blocks()[index];
    const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
    if (start < end && start + bytes.size() > begin) Copy(index);
  }
  // A reader that found its block in place has then finished with it.
  const std::lock_guard lock(readers_);
}

void ServedSnapshot::Detach() {
  copier_.request_stop();
  CopyBetween(0, std::numeric_limits<std::uintptr_t>::max());
}

void ServedSnapshot::Abandon(absl::Status why) {
  {
    const std::scoped_lock lock(copying_, readers_);
    error_.Update(std::move(why));
  }
  Detach();
}

absl::StatusOr<std::span<const std::byte>> ServedSnapshot::Read(std::size_t block,
                                                                Scratch& scratch) {
  const std::span<const std::byte> own = image_.blocks()[block];
  scratch.resize(own.size());
  const std::shared_lock lock(readers_);
  const std::int64_t place = blocks_[block].place;
  if (place == kGone)
    return error_.ok() ? absl::DataLossError("it asked for a block that it has had") : error_;
  if (place == kInPlace) {
    std::ranges::copy(own, scratch.begin());
  } else {
    MUSTER_RETURN_IF_ERROR(copies_.Read(place, scratch));
  }
  return std::span<const std::byte>(scratch);
}

}  // namespace muster
