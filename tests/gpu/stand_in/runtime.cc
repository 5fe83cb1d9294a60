// The CUDA runtime's devices, streams, events and graphs. A call that is missing here reaches the
// real runtime, which fails for want of a driver. Arguments that are not needed are left off.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda.h"
#include "stream.h"

namespace muster::stand_in {
namespace {

constexpr int kVersion = 13020;

std::mutex events_mutex;  // torch's watchdog queries an event that another thread records.

Event Read(const Event* event) {
  const std::lock_guard lock(events_mutex);
  return *event;
}

Event EndOf(void* handle) { return {Stream::From(handle), Stream::From(handle)->End()}; }

template <typename T>
int Answer(T* result, T value) {
  if (result != nullptr) *result = value;
  return kCudaSuccess;
}

int Unsupported() { return kCudaNotSupported; }

[[noreturn]] void RefuseKernel() {
  std::fputs("The GPU's stand-in cannot run a CUDA kernel; see _operators.py.\n", stderr);
  std::abort();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cudaDriverGetVersion(int* version) { return Answer(version, kVersion); }
int cudaRuntimeGetVersion(int* version) { return Answer(version, kVersion); }
int cudaGetLastError() { return kCudaSuccess; }
int cudaPeekAtLastError() { return kCudaSuccess; }
int cudaLaunchKernel() { RefuseKernel(); }
int cudaLaunchKernelExC() { RefuseKernel(); }
int __cudaPushCallConfiguration() { RefuseKernel(); }

int cudaGetDeviceCount(int* count) { return Answer(count, static_cast<int>(VisibleGpus().size())); }
int cudaGetDevice(int* device) { return Answer(device, CurrentDevice()); }
int cudaDeviceGetAttribute(int* value) { return Answer(value, 0); }
int cudaDeviceCanAccessPeer(int* can) { return Answer(can, 0); }

int cudaSetDevice(int device) {
  if (device < 0 || std::cmp_greater_equal(device, VisibleGpus().size())) return kCudaInvalidDevice;
  return Answer(&CurrentDevice(), device);
}

int cudaGetDeviceProperties(DeviceProperties* properties, int device) {
  *properties = {.name = {"a stand-in for a GPU"},
                 .uuid = {static_cast<char>(1 + VisibleGpus().at(device))},
                 .total_memory = kDeviceBytes,
                 .warp_size = 32,
                 .major = 9,
                 .multiprocessors = 1};
  return kCudaSuccess;
}

int cudaDeviceSynchronize() {
  std::vector<Event> ends;
  for (Stream* stream : Stream::OfDevice(CurrentDevice())) ends.push_back(EndOf(stream));
  for (const Event& end : ends) HostWait(end);
  return kCudaSuccess;
}

int cuCtxGetCurrent(void** context) { return Answer<void*>(context, &events_mutex); }

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  return Answer(active, 1);
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     std::uint64_t /*flags*/, int* status) {
  *function = reinterpret_cast<void*>(Unsupported);
  if (name == std::string_view("cuCtxGetCurrent")) {
    *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  } else if (name == std::string_view("cuDevicePrimaryCtxGetState")) {
    *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
  }
  return Answer(status, 0);
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  Answer(least, 0);
  return Answer(greatest, -3);
}

int cudaStreamCreate(Stream** stream) { return Answer(stream, Stream::Create()); }
int cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
int cudaStreamGetPriority(void* /*stream*/, int* priority) { return Answer(priority, 0); }
int cudaStreamDestroy() { return kCudaSuccess; }
int cudaStreamQuery(void* stream) {
  return HostQuery(EndOf(stream)) ? kCudaSuccess : kCudaNotReady;
}

int cudaStreamSynchronize(void* stream) {
  HostWait(EndOf(stream));
  return kCudaSuccess;
}

int cudaStreamWaitEvent(void* stream, const Event* event) {
  if (const Event now = Read(event); now.stream && !now.stream->HasReached(now.position)) {
    Stream::From(stream)->Enqueue(Work::kOther, [now] { now.stream->Await(now.position); });
  }
  return kCudaSuccess;
}

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  Launch(Stream::From(stream), Work::kOther, [=] { function(argument); });
  return kCudaSuccess;
}

int cudaEventCreate(Event** event) { return Answer(event, new Event); }
int cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }
int cudaEventQuery(Event* event) { return HostQuery(Read(event)) ? kCudaSuccess : kCudaNotReady; }
int cudaEventElapsedTime(float* milliseconds) { return Answer(milliseconds, 0.0F); }

int cudaEventDestroy(Event* event) {
  delete event;
  return kCudaSuccess;
}

int cudaEventRecord(Event* event, void* stream) {
  const std::lock_guard lock(events_mutex);
  return Answer(event, EndOf(stream));
}

int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }

int cudaEventSynchronize(Event* event) {
  HostWait(Read(event));
  return kCudaSuccess;
}

// A graph is the work of one stream.
int cudaThreadExchangeStreamCaptureMode() { return kCudaSuccess; }

int cudaStreamBeginCapture(void* stream) {
  Stream::From(stream)->BeginCapture();
  return kCudaSuccess;
}

int cudaStreamEndCapture(void* stream, Graph** graph) {
  return Answer(graph, new Graph(Stream::From(stream)->EndCapture()));
}

int cudaStreamIsCapturing(void* stream, int* status) {
  return Answer(status, int{Stream::From(stream)->CaptureId() != 0});
}

int cudaStreamGetCaptureInfo(void* stream, int* status, std::uint64_t* id) {
  Answer(id, Stream::From(stream)->CaptureId());
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(const Graph* graph, void* /*nodes*/, std::size_t* count) {
  return Answer(count, graph->size());
}

int cudaGraphInstantiate(Graph** copy, const Graph* graph) {
  return Answer(copy, new Graph(*graph));
}

int cudaGraphInstantiateWithFlags(Graph** copy, const Graph* graph) {
  return cudaGraphInstantiate(copy, graph);
}

int cudaGraphLaunch(const Graph* graph, void* stream) {
  for (const Task& task : *graph) Launch(Stream::From(stream), Work::kOther, task);
  return kCudaSuccess;
}

int cudaGraphDestroy(Graph* graph) {
  delete graph;
  return kCudaSuccess;
}

int cudaGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace muster::stand_in
