#include "stream.h"

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <utility>

#include "counters.h"

// Weak, as the library is also preloaded into programs that are not Python.
extern "C" {
// NOLINTBEGIN(readability-identifier-naming)
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void* state);
// NOLINTEND(readability-identifier-naming)
}

namespace muster::stand_in {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Stream*> all;
  std::map<int, Stream*> defaults;
};

Registry& Streams() {
  static auto* const registry = new Registry;
  return *registry;
}

std::array<std::atomic<double>, 5> latencies;

// A thread that launches nothing, such as torch's watchdog, holds no work up by waiting.
thread_local bool has_launched_since_wait = false;
thread_local Event last_unready;
thread_local int unready_queries = 0;  // Of that event, in a row.
// torch's allocator also queries an event again and again, but goes on with its work in between.
constexpr int kQueriesOfAWait = 10;

void NoteWait() {
  if (std::exchange(has_launched_since_wait, false)) ++Counts().host_waits;
}

}  // namespace

void SetLatency(Work work, double seconds) {
  latencies.at(static_cast<std::size_t>(work)) = seconds;
}

double Latency(Work work) { return latencies.at(static_cast<std::size_t>(work)); }

void Sleep(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

const std::vector<int>& VisibleGpus() {
  static const auto* const gpus = [] {
    const char* text = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
    std::istringstream list(text == nullptr ? "0" : text);
    auto* numbers = new std::vector<int>;
    for (int number = 0; list >> number; list.ignore()) numbers->push_back(number);
    return numbers;
  }();
  return *gpus;
}

Stream* Stream::Create() {
  const std::lock_guard lock(Streams().mutex);
  return Streams().all.emplace_back(new Stream(CurrentDevice()));
}

Stream* Stream::From(void* handle) {
  // 1 and 2 are CUDA's other names for a default stream.
  if (reinterpret_cast<std::uintptr_t>(handle) > 2) return static_cast<Stream*>(handle);
  const std::lock_guard lock(Streams().mutex);
  Stream*& stream = Streams().defaults[CurrentDevice()];
  if (stream == nullptr) stream = Streams().all.emplace_back(new Stream(CurrentDevice()));
  return stream;
}

std::vector<Stream*> Stream::OfDevice(int device) {
  const std::lock_guard lock(Streams().mutex);
  std::vector<Stream*> streams = Streams().all;
  std::erase_if(streams, [&](const Stream* each) { return each->device() != device; });
  return streams;
}

void Stream::Enqueue(Work work, Task task) {
  if (const double latency = Latency(work); latency > 0) {
    task = [latency, inner = std::move(task)] {
      Sleep(latency);
      inner();
    };
  }
  const std::lock_guard lock(mutex_);
  if (capture_id_ != 0) {
    captured_.push_back(std::move(task));
    return;
  }
  // torch makes dozens of streams that it never uses.
  if (queued_++ == 0) std::thread(&Stream::Run, this).detach();
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

std::uint64_t Stream::End() {
  const std::lock_guard lock(mutex_);
  return queued_;
}

bool Stream::HasReached(std::uint64_t position) {
  const std::lock_guard lock(mutex_);
  return finished_ >= position;
}

void Stream::Await(std::uint64_t position) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= position; });
}

void Stream::BeginCapture() {
  static std::atomic<std::uint64_t> captures = 0;
  const std::lock_guard lock(mutex_);
  capture_id_ = ++captures;
}

Graph Stream::EndCapture() {
  const std::lock_guard lock(mutex_);
  capture_id_ = 0;
  return std::exchange(captured_, {});
}

std::uint64_t Stream::CaptureId() {
  const std::lock_guard lock(mutex_);
  return capture_id_;
}

void Stream::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

void NoteLaunch() {
  has_launched_since_wait = true;
  last_unready = {};
}

void Launch(Stream* stream, Work work, Task task) {
  NoteLaunch();
  stream->Enqueue(work, std::move(task));
}

void HostWait(const Event& event) {
  NoteWait();
  if (event.stream == nullptr || event.stream->HasReached(event.position)) return;
  // Operators are Python's work here, and a real device would not need the interpreter's lock.
  const bool has_lock = PyGILState_Check != nullptr && PyGILState_Check() != 0;
  void* state = has_lock ? PyEval_SaveThread() : nullptr;
  event.stream->Await(event.position);
  if (has_lock) PyEval_RestoreThread(state);
}

bool HostQuery(const Event& event) {
  if (event.stream == nullptr || event.stream->HasReached(event.position)) return true;
  if (event.stream != last_unready.stream || event.position != last_unready.position) {
    unready_queries = 0;
  }
  if (++unready_queries == kQueriesOfAWait) NoteWait();
  last_unready = event;
  return false;
}

}  // namespace muster::stand_in
