// The calls of CUDA's driver by which Muster copies a state. They need a current context, as the
// real ones do.
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "cuda.h"
#include "stream.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int cudaHostAlloc(void** address, std::size_t bytes);
int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind, void* stream);
int cudaStreamSynchronize(void* stream);
}

namespace muster::stand_in {
namespace {

constexpr int kInvalidContext = 201;

// A context is a device's number plus one. These are the devices to go back to.
thread_local std::vector<int> outer_devices;

int InContext(const auto& call) { return outer_devices.empty() ? kInvalidContext : call(); }

}  // namespace

extern "C" {

int cuInit() { return kCudaSuccess; }

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && std::cmp_less(ordinal, VisibleGpus().size()) ? kCudaSuccess
                                                                      : kCudaInvalidDevice;
}

int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  *context = device + 1;
  return kCudaSuccess;
}

int cuCtxPushCurrent_v2(std::intptr_t context) {
  outer_devices.push_back(std::exchange(CurrentDevice(), static_cast<int>(context - 1)));
  return kCudaSuccess;
}

int cuCtxPopCurrent_v2() {
  return InContext([] {
    CurrentDevice() = outer_devices.back();
    outer_devices.pop_back();
    return int{kCudaSuccess};
  });
}

int cuThreadExchangeStreamCaptureMode() { return kCudaSuccess; }

int cuStreamCreate(Stream** stream) {
  return InContext([&] {
    *stream = Stream::Create();
    return int{kCudaSuccess};
  });
}

int cuStreamSynchronize(void* stream) {
  return InContext([&] { return cudaStreamSynchronize(stream); });
}

int cuMemHostAlloc(void** address, std::size_t bytes) {
  return InContext([&] { return cudaHostAlloc(address, bytes); });
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes, void* stream) {
  return InContext([&] { return cudaMemcpyAsync(to, from, bytes, kDeviceToHost, stream); });
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes, void* stream) {
  return InContext([&] { return cudaMemcpyAsync(to, from, bytes, kHostToDevice, stream); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace muster::stand_in
