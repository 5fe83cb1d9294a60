#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace muster::stand_in {

using Task = std::function<void()>;
using Graph = std::vector<Task>;

// The kinds of work that a test can slow down.
enum class Work { kOperator, kCopyToHost, kCopyToDevice, kCollective, kOther };

void SetLatency(Work work, double seconds);
double Latency(Work work);
void Sleep(double seconds);

// The calling thread's current device.
int& CurrentDevice();
// Which of the machine's GPUs each device is, from CUDA_VISIBLE_DEVICES.
const std::vector<int>& VisibleGpus();

// Runs its tasks in order, on a thread of its own. It lasts as long as the process.
class Stream {
 public:
  static Stream* Create();
  // A null handle is the default stream of the current device.
  static Stream* From(void* handle);
  static std::vector<Stream*> OfDevice(int device);

  int device() const { return device_; }

  void Enqueue(Work work, Task task);

  // A position is a number of tasks.
  std::uint64_t End();
  bool HasReached(std::uint64_t position);
  void Await(std::uint64_t position);

  // Between these, tasks go to a graph and do not run.
  void BeginCapture();
  Graph EndCapture();
  // Zero unless it is capturing.
  std::uint64_t CaptureId();

 private:
  explicit Stream(int device) : device_(device) {}
  [[noreturn]] void Run();

  const int device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::uint64_t queued_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t capture_id_ = 0;
  Graph captured_;
};

// What a cudaEvent_t points to.
struct Event {
  Stream* stream = nullptr;  // Null until it is recorded.
  std::uint64_t position = 0;
};

// These are for the program's threads, and count what those do.
void Launch(Stream* stream, Work work, Task task);
void HostWait(const Event& event);
bool HostQuery(const Event& event);
// For work that the calling thread has run in place of an idle stream.
void NoteLaunch();

}  // namespace muster::stand_in
