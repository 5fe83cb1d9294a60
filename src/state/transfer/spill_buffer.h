#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>

#include <absl/status/status.h>

#include "base/posix.h"

namespace muster {

// The memory that several SpillBuffers may still take.
using MemoryBudget = std::atomic<std::int64_t>;

// Bytes that are appended at one end and dropped at the other. They lie in memory while the budget
// lasts, and otherwise in a temporary file that has no name. Thread-safe.
class SpillBuffer {
 public:
  static constexpr std::int64_t kChunkBytes = std::int64_t{4} << 20;

  explicit SpillBuffer(std::shared_ptr<MemoryBudget> budget) : budget_(std::move(budget)) {}
  SpillBuffer(const SpillBuffer&) = delete;
  SpillBuffer& operator=(const SpillBuffer&) = delete;
  ~SpillBuffer();

  // Offsets count from the first byte that was ever appended.
  std::uint64_t end() const { return end_; }
  std::uint64_t size() const { return end_ - begin_; }

  // ResourceExhausted: there is neither memory nor a disk with room.
  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status Read(std::uint64_t offset, std::span<std::byte> bytes) const;
  void DropBefore(std::uint64_t offset);

 private:
  absl::Status AddChunk();
  void DropChunk();

  const std::shared_ptr<MemoryBudget> budget_;
  mutable std::mutex mutex_;
  std::deque<std::byte*> chunks_;  // Null for one in the file, where it lies at its own offset.
  std::uint64_t first_chunk_ = 0;
  UniqueFd file_;
  std::atomic<std::uint64_t> begin_ = 0;
  std::atomic<std::uint64_t> end_ = 0;
};

}  // namespace muster
