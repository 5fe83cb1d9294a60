// What the Python package calls.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <shared_mutex>

#include "counters.h"
#include "stream.h"

namespace muster::stand_in {
namespace {

std::shared_mutex python_mutex;
std::atomic<bool> python_has_ended = false;

}  // namespace

extern "C" {

// Whether an operator could run at once, and be in order. If so, the caller runs it.
bool StandInClaimIdle(void* handle) {
  Stream* stream = Stream::From(handle);
  NoteLaunch();
  return Latency(Work::kOperator) == 0 && stream->CaptureId() == 0 &&
         stream->HasReached(stream->End());
}

void StandInLaunch(void* stream, void (*run)(std::int64_t), std::int64_t number) {
  Launch(Stream::From(stream), Work::kOperator, [=] {
    const std::shared_lock lock(python_mutex);
    if (!python_has_ended) run(number);
  });
}

// A thread that calls into an interpreter that is shutting down is killed.
void StandInEndPython() {
  python_has_ended = true;
  const std::lock_guard lock(python_mutex);
}

void StandInDelay(void* stream, double seconds) {
  Launch(Stream::From(stream), Work::kOther, [=] { Sleep(seconds); });
}

std::atomic<bool>* StandInHold(void* stream) {
  auto* released = new std::atomic<bool>(false);  // Never freed, as both sides use it last.
  Launch(Stream::From(stream), Work::kOther, [=] { released->wait(false); });
  return released;
}

void StandInRelease(std::atomic<bool>* released) {
  *released = true;
  released->notify_all();
}

void StandInSetLatency(int work, double seconds) { SetLatency(static_cast<Work>(work), seconds); }

// Returns the number of copies, of which it gives the first `room`.
std::size_t StandInRead(std::array<std::int64_t, 7>* numbers, Copy* copies, std::size_t room) {
  Counters& counts = Counts();
  const std::lock_guard lock(counts.mutex);
  *numbers = {counts.host_waits,  counts.collectives,  counts.communicators, counts.device.bytes,
              counts.device.peak, counts.pinned.bytes, counts.pinned.peak};
  std::copy_n(counts.copies.begin(), std::min(room, counts.copies.size()), copies);
  return counts.copies.size();
}

void StandInReset() {
  NoteLaunch();  // So that this thread's next wait counts.
  Counters& counts = Counts();
  const std::lock_guard lock(counts.mutex);
  counts.host_waits = counts.collectives = 0;
  counts.copies.clear();
  counts.device.peak = counts.device.bytes;
  counts.pinned.peak = counts.pinned.bytes;
}

}  // extern "C"

}  // namespace muster::stand_in
