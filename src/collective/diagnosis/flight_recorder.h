#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "collective/transport/frame.h"
#include "muster/communicator.h"

namespace muster {

// The flight recorder. One thread writes, without a lock, and any may read.
class FlightRecorder {
 public:
  void Begin(const FrameHeader& label, Algorithm algorithm);

  void Amend(Algorithm algorithm);  // Of the call that began last.

  // For all that has begun.
  void Complete() {
    completed_.store(begun_.load(std::memory_order_relaxed), std::memory_order_release);
  }
  void Fail() { failed_.store(true, std::memory_order_release); }

  std::vector<CallRecord> Read() const;

 private:
  // A frame header, and then the algorithm and the time.
  static constexpr std::size_t kHeaderWords = FrameHeader::kBytes / 8;
  using Entry = std::array<std::atomic<std::uint64_t>, kHeaderWords + 1>;

  // Spare entries take the writes that may come in the middle of a reading.
  static constexpr std::size_t kEntries = 2 * Communicator::kRecordedCalls;

  std::atomic<std::uint64_t> begun_ = 0;
  std::atomic<std::uint64_t> completed_ = 0;
  std::atomic<bool> failed_ = false;
  std::array<Entry, kEntries> entries_ = {};
};

}  // namespace muster
