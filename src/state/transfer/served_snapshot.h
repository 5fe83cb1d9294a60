#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "state/state_image.h"
#include "state/transfer/spill_buffer.h"
#include "state/transfer/transfer.h"

namespace muster {

// A state that other threads serve while the program runs. It lies in the program's own memory, and
// only the blocks that are still unsent when the program is about to change them are copied.
class ServedSnapshot final : public ServedState {
 public:
  ServedSnapshot(StateImage image, std::shared_ptr<MemoryBudget> budget);

  // Before serving begins, once for each healer.
  void Expect(int stripe, int stripes);

  // Copies in the background those blocks that will not have been sent `within` that time.
  void CopyAhead(absl::Duration within);

  // For the program's thread. After Detach() its memory is not touched again. If there is no room
  // for a copy, the transfers that need that block fail.
  void Preserve(std::span<const std::byte> memory);
  void Detach();
  void Abandon(absl::Status why);  // The same, with no copy.

  std::uint64_t copied_bytes() const { return copies_.end(); }

  const StateImage& image() const override { return image_; }
  absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch) override;
  void NoteSent(std::size_t block) override { sent_ += --blocks_[block].healers == 0 ? 1 : 0; }

 private:
  static constexpr std::int64_t kInPlace = -1;
  static constexpr std::int64_t kGone = -2;

  struct Block {
    std::atomic<int> healers = 0;                // That may yet need it.
    std::atomic<std::int64_t> place = kInPlace;  // Or its offset in `copies_`.
  };

  bool Copy(std::size_t index);  // False if there was no need.
  void CopyBetween(std::uintptr_t begin, std::uintptr_t end);

  const StateImage image_;
  std::vector<Block> blocks_;
  std::atomic<std::int64_t> sent_ = 0;
  SpillBuffer copies_;
  std::mutex copying_;
  std::shared_mutex readers_;  // Of the program's memory.
  absl::Status error_;         // It is set before any block is gone for want of room.
  std::jthread copier_;
};

}  // namespace muster
