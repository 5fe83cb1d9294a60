// The little that the stand-in needs of CUDA 13's declarations.
#pragma once

#include <array>
#include <cstddef>

namespace muster::stand_in {

enum CudaError {
  kCudaSuccess = 0,
  kCudaInvalidValue = 1,
  kCudaOutOfMemory = 2,
  kCudaInvalidDevice = 101,
  kCudaNotReady = 600,
  kCudaNotSupported = 801,
};

enum CopyKind { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };

inline constexpr std::size_t kDeviceBytes = std::size_t{16} << 30;

// The start of cudaDeviceProp.
struct DeviceProperties {
  std::array<char, 256> name;
  std::array<char, 16> uuid;
  std::array<char, 12> luid;
  std::size_t total_memory;
  std::size_t shared_memory_per_block;
  int registers_per_block;
  int warp_size;
  std::size_t pitch;
  int threads_per_block;
  std::array<int, 6> largest_block_and_grid;
  std::size_t constant_memory;
  int major;
  int minor;
  std::array<std::size_t, 2> texture_alignments;
  int multiprocessors;
};

// The start of cudaPointerAttributes.
struct PointerAttributes {
  enum { kPageable, kPinned, kDevice } type;
  int device;
  const void* device_pointer;
  const void* host_pointer;
};

}  // namespace muster::stand_in

extern "C" int cudaDeviceSynchronize();  // NOLINT(readability-identifier-naming)
