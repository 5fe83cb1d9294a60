#include "collective/diagnosis/flight_recorder.h"

#include <algorithm>
#include <ctime>

namespace muster {
namespace {

// The last word holds the algorithm in its low byte, and above it the time in microseconds.
constexpr int kTimeShift = 8;

// The coarse clock takes a few nanoseconds, and the exact one a tenth of the shortest call.
std::uint64_t CoarseMicroseconds() {
  timespec now = {};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return static_cast<std::uint64_t>((now.tv_sec * 1'000'000) + (now.tv_nsec / 1000));
}

}  // namespace

void FlightRecorder::Begin(const FrameHeader& label, Algorithm algorithm) {
  const std::uint64_t index = begun_.load(std::memory_order_relaxed);
  Entry& entry = entries_[index % kEntries];
  for (std::size_t i = 0; i < kHeaderWords; ++i)
    entry[i].store(LoadLittleEndian<std::uint64_t>(label.data() + (8 * i)),
                   std::memory_order_release);
  entry.back().store((CoarseMicroseconds() << kTimeShift) | static_cast<std::uint64_t>(algorithm),
                     std::memory_order_release);
  begun_.store(index + 1, std::memory_order_release);
}

void FlightRecorder::Amend(Algorithm algorithm) {
  auto& stamp = entries_[(begun_.load(std::memory_order_relaxed) - 1) % kEntries].back();
  const std::uint64_t time = stamp.load(std::memory_order_relaxed) >> kTimeShift;
  stamp.store((time << kTimeShift) | static_cast<std::uint64_t>(algorithm),
              std::memory_order_release);
}

std::vector<CallRecord> FlightRecorder::Read() const {
  struct Copy {
    FrameHeader header;
    std::uint64_t stamp;
  };
  std::array<Copy, Communicator::kRecordedCalls> copies = {};
  const bool failed = failed_.load(std::memory_order_acquire);
  std::uint64_t first = 0;
  std::uint64_t end = 0;
  do {
    end = begun_.load(std::memory_order_acquire);
    first = end - std::min<std::uint64_t>(end, copies.size());
    for (std::uint64_t index = first; index < end; ++index) {
      const Entry& entry = entries_[index % kEntries];
      Copy& copy = copies[index - first];
      for (std::size_t i = 0; i < kHeaderWords; ++i)
        StoreLittleEndian(copy.header.data() + (8 * i), entry[i].load());
      copy.stamp = entry.back().load();
    }
  } while (begun_.load() - first >= kEntries);
  const std::uint64_t completed = completed_.load(std::memory_order_acquire);

  const auto unfinished = failed ? CallRecord::State::kFailed : CallRecord::State::kRunning;
  std::vector<CallRecord> records;
  for (std::uint64_t index = first; index < end; ++index) {
    const Copy& copy = copies[index - first];
    records.push_back(
        {.call = copy.header.call().ToString(),
         .algorithm = static_cast<Algorithm>(copy.stamp & UINT8_MAX),
         .began = absl::FromUnixMicros(static_cast<std::int64_t>(copy.stamp >> kTimeShift)),
         .state = index < completed ? CallRecord::State::kCompleted : unfinished});
  }
  return records;
}

}  // namespace muster
