#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <thread>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "state/state_image.h"
#include "state/transfer/spill_buffer.h"
#include "state/transfer/transfer.h"

namespace muster {

// A state that other threads send to learners or to a disk while the program runs. It lies in the
// program's own memory, and only the blocks that are still unsent when the program is about to
// change them are copied.
class Snapshot final : public ServedState {
 public:
  Snapshot(StateImage image, std::shared_ptr<MemoryBudget> budget);

  // Before serving begins, once for each reader.
  void Expect(int stripe, int stripes);
  void CopyThoseThatChangeInStep();  // After that, and before the step.
  // Before serving begins. Keeps the PrefixHash() of each buffer, so that Read() can tell if the
  // program has swapped in other weights unannounced. IsStateChanged() is then true of its error.
  absl::Status Sample();

  // Copies in the background those blocks that will not have been sent `within` that time.
  void CopyAhead(absl::Duration within);

  // For the program's thread. After Detach() its memory is not touched again. If there is no room
  // for a copy, the transfers that need that block fail.
  void Detach();
  void Abandon(absl::Status why);  // The same, with no copy.

  std::uint64_t copied_bytes() const { return copies_.end(); }
  std::uint64_t bytes_to_copy() const;  // By a Detach() now.

  // As Read(), but with no copy. The program may be waiting, so `visit` must not.
  using Visitor = absl::FunctionRef<void(std::span<const std::byte>)>;
  absl::Status Visit(std::size_t block, Scratch& scratch, Visitor visit);

  const StateImage& image() const override { return image_; }
  absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch) override;
  void NoteSent(std::size_t block) override { sent_ += --blocks_[block].readers == 0 ? 1 : 0; }

 private:
  static constexpr std::int64_t kInPlace = -1;
  static constexpr std::int64_t kGone = -2;

  struct Block {
    std::atomic<int> readers = 0;                // That may yet need it.
    std::atomic<std::int64_t> place = kInPlace;  // Or its offset in `copies_`.
    std::optional<std::uint64_t> sample;
  };

  bool Copy(std::size_t index);  // False if there was no need.
  void CopyBlocks(std::size_t first, std::size_t end);

  const StateImage image_;
  std::vector<Block> blocks_;
  std::atomic<std::int64_t> sent_ = 0;
  SpillBuffer copies_;
  std::mutex copying_;
  Scratch staged_;             // On its way from a device to `copies_`.
  std::shared_mutex reading_;  // Of the program's memory.
  absl::Status error_;         // It is set before any block is gone for want of room.
  std::jthread copier_;
};

absl::Status StateChangedError();
bool IsStateChanged(const absl::Status& error);

}  // namespace muster
