#include "state/transfer/snapshot.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"

namespace muster {
namespace {

constexpr const char* kChanged = "the program changed its state before the next commit";

}  // namespace

absl::Status StateChangedError() { return absl::AbortedError(kChanged); }

bool IsStateChanged(const absl::Status& error) { return error.message() == kChanged; }

Snapshot::Snapshot(StateImage image, std::shared_ptr<MemoryBudget> budget)
    : image_(std::move(image)), blocks_(image_.blocks().size()), copies_(std::move(budget)) {}

void Snapshot::Expect(int stripe, int stripes) {
  for (auto block = static_cast<std::size_t>(stripe); block < blocks_.size(); block += stripes)
    ++blocks_[block].readers;
}

absl::Status Snapshot::Sample() {
  for (std::size_t buffer = 0; buffer < image_.buffers().size(); ++buffer) {
    const std::size_t block = image_.FirstBlock(buffer);
    if (block == image_.FirstBlock(buffer + 1) || blocks_[block].place != kInPlace) continue;
    MUSTER_ASSIGN_OR_RETURN(blocks_[block].sample, image_.PrefixHash(block));
  }
  return absl::OkStatus();
}

std::uint64_t Snapshot::bytes_to_copy() const {
  std::uint64_t bytes = 0;
  for (std::size_t index = 0; index < blocks_.size(); ++index) {
    if (blocks_[index].readers > 0 && blocks_[index].place == kInPlace)
      bytes += image_.blocks()[index].size();
  }
  return bytes;
}

void Snapshot::CopyThoseThatChangeInStep() {
  for (std::size_t buffer = 0; buffer < image_.buffers().size(); ++buffer) {
    if (image_.buffers()[buffer].changes_in_step)
      CopyBlocks(image_.FirstBlock(buffer), image_.FirstBlock(buffer + 1));
  }
}

bool Snapshot::Copy(std::size_t index) {
  const std::lock_guard copying(copying_);
  Block& block = blocks_[index];
  if (block.place != kInPlace) return false;
  std::int64_t place = kGone;
  if (block.readers > 0 && error_.ok()) {
    place = static_cast<std::int64_t>(copies_.end());
    const auto bytes = image_.Read(index, staged_);
    if (const auto error = bytes.ok() ? copies_.Append(*bytes) : bytes.status(); !error.ok()) {
      const std::lock_guard lock(reading_);
      error_ = error;
      place = kGone;
    }
  }
  block.place = place;
  return place != kGone;
}

// It goes from the back, as the transfers go from the front.
void Snapshot::CopyAhead(absl::Duration within) {
  static constexpr absl::Duration kPause = absl::Milliseconds(10);
  const auto is_wanted = [](const Block& block) { return block.readers > 0; };
  const std::lock_guard copying(copying_);
  sent_ = 0;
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

void Snapshot::CopyBlocks(std::size_t first, std::size_t end) {
  while (end > first) Copy(--end);
  // A reader that found its block in place has then finished with it.
  const std::lock_guard lock(reading_);
}

void Snapshot::Detach() {
  {
    const std::lock_guard copying(copying_);
    copier_.request_stop();
  }
  CopyBlocks(0, blocks_.size());
}

void Snapshot::Abandon(absl::Status why) {
  {
    const std::scoped_lock lock(copying_, reading_);
    error_.Update(std::move(why));
  }
  Detach();
}

absl::Status Snapshot::Visit(std::size_t block, Scratch& scratch, Visitor visit) {
  const std::shared_lock lock(reading_);
  const std::int64_t place = blocks_[block].place;
  if (place == kGone)
    return error_.ok() ? absl::DataLossError("it asked for a block that it has had") : error_;
  std::span<const std::byte> bytes;
  if (place == kInPlace) {
    MUSTER_ASSIGN_OR_RETURN(bytes, image_.Read(block, scratch));
  } else {
    scratch.resize(image_.blocks()[block].size());
    MUSTER_RETURN_IF_ERROR(copies_.Read(place, scratch));
    bytes = scratch;
  }
  visit(bytes);
  const std::optional<std::uint64_t>& sample = blocks_[block].sample;
  return !sample || sample == StateImage::PrefixHash(block, bytes) ? absl::OkStatus()
                                                                   : StateChangedError();
}

absl::StatusOr<std::span<const std::byte>> Snapshot::Read(std::size_t block, Scratch& scratch) {
  MUSTER_RETURN_IF_ERROR(Visit(block, scratch, [&](std::span<const std::byte> bytes) {
    if (bytes.data() != scratch.data()) scratch.assign(bytes.begin(), bytes.end());
  }));
  return std::span<const std::byte>(scratch);
}

}  // namespace muster
