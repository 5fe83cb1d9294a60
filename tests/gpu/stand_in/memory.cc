// The CUDA runtime's calls that allocate and copy.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "counters.h"
#include "cuda.h"
#include "stream.h"

namespace muster::stand_in {
namespace {

// CUDA copies so much from pageable memory without waiting for the stream.
constexpr std::size_t kBufferedBytes = 64 << 10;

struct Block {
  std::size_t bytes;
  int device;
};

// By their addresses. The counters' mutex guards them.
std::map<const std::byte*, Block>& Blocks() {
  static auto* const blocks = new std::map<const std::byte*, Block>;
  return *blocks;
}

Memory& MemoryOf(const void* address) {
  return IsOnDevice(address) ? Counts().device : Counts().pinned;
}

void Remember(const void* address, std::size_t bytes) {
  const std::lock_guard lock(Counts().mutex);
  Blocks()[static_cast<const std::byte*>(address)] = {bytes, CurrentDevice()};
  Memory& memory = MemoryOf(address);
  memory.bytes += static_cast<std::int64_t>(bytes);
  memory.peak = std::max(memory.peak, memory.bytes);
}

// Returns its size, or zero if it is not known.
std::size_t Forget(const void* address) {
  const std::lock_guard lock(Counts().mutex);
  const auto node = Blocks().extract(static_cast<const std::byte*>(address));
  if (node.empty()) return 0;
  MemoryOf(address).bytes -= static_cast<std::int64_t>(node.mapped().bytes);
  return node.mapped().bytes;
}

std::optional<Block> BlockAround(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const std::lock_guard lock(Counts().mutex);
  auto found = Blocks().upper_bound(byte);
  if (found == Blocks().begin()) return std::nullopt;
  --found;
  return byte < found->first + found->second.bytes ? std::optional(found->second) : std::nullopt;
}

int Allocate(void** address, std::size_t bytes, std::uintptr_t bit) {
  *address = nullptr;
  if (bytes == 0) return kCudaSuccess;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return kCudaOutOfMemory;
  std::memset(start, kGarbage, bytes);
  *address = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(start) | bit);
  Remember(*address, bytes);
  return kCudaSuccess;
}

int Free(void* address) {
  if (address == nullptr) return kCudaSuccess;
  cudaDeviceSynchronize();  // As CUDA does.
  return munmap(HostAddress(address), Forget(address)) == 0 ? kCudaSuccess : kCudaInvalidValue;
}

int StartCopy(void* to, const void* from, std::size_t bytes, void* handle) {
  const auto kind = static_cast<CopyKind>(int{IsOnDevice(to)} + (2 * int{IsOnDevice(from)}));
  const bool pageable = !BlockAround(to) || !BlockAround(from);
  {
    const std::lock_guard lock(Counts().mutex);
    Counts().copies.push_back({kind, static_cast<std::int64_t>(bytes),
                               kind != kDeviceToDevice && !pageable,
                               reinterpret_cast<std::int64_t>(handle)});
  }
  const Work work = kind == kDeviceToHost   ? Work::kCopyToHost
                    : kind == kHostToDevice ? Work::kCopyToDevice
                                            : Work::kOperator;
  Stream* stream = Stream::From(handle);
  std::byte* target = HostAddress(to);
  const std::byte* source = HostAddress(from);
  if (pageable && kind == kHostToDevice && bytes <= kBufferedBytes) {
    Launch(stream, work, [target, buffer = std::vector(source, source + bytes)] {
      std::ranges::copy(buffer, target);
    });
    return kCudaSuccess;
  }
  Launch(stream, work, [=] { std::memmove(target, source, bytes); });
  if (pageable) HostWait({stream, stream->End()});
  return kCudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cudaMalloc(void** address, std::size_t bytes) { return Allocate(address, bytes, kDeviceBit); }
int cudaFree(void* address) { return Free(address); }
int cudaHostAlloc(void** address, std::size_t bytes) { return Allocate(address, bytes, 0); }
int cudaMallocHost(void** address, std::size_t bytes) { return Allocate(address, bytes, 0); }
int cudaFreeHost(void* address) { return Free(address); }

int cudaHostRegister(void* address, std::size_t bytes) {
  Remember(address, bytes);
  return kCudaSuccess;
}

int cudaHostUnregister(void* address) {
  return Forget(address) == 0 ? kCudaInvalidValue : kCudaSuccess;
}

int cudaMemGetInfo(std::size_t* available, std::size_t* total) {
  const std::lock_guard lock(Counts().mutex);
  *total = kDeviceBytes;
  *available = kDeviceBytes - static_cast<std::size_t>(Counts().device.bytes);
  return kCudaSuccess;
}

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  *attributes = {PointerAttributes::kPageable, -2, nullptr, address};
  if (const std::optional<Block> block = BlockAround(address); block && IsOnDevice(address)) {
    *attributes = {PointerAttributes::kDevice, block->device, address, nullptr};
  } else if (block) {
    *attributes = {PointerAttributes::kPinned, block->device, address, address};
  }
  return kCudaSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int /*kind*/, void* stream) {
  return StartCopy(to, from, bytes, stream);
}

int cudaMemcpyPeerAsync(void* to, int /*device*/, const void* from, int /*device*/,
                        std::size_t bytes, void* stream) {
  return StartCopy(to, from, bytes, stream);
}

int cudaMemcpy(void* to, const void* from, std::size_t bytes) {
  StartCopy(to, from, bytes, nullptr);
  HostWait({Stream::From(nullptr), Stream::From(nullptr)->End()});
  return kCudaSuccess;
}

int cudaMemsetAsync(void* to, int value, std::size_t bytes, void* stream) {
  Launch(Stream::From(stream), Work::kOperator,
         [=] { std::memset(HostAddress(to), value, bytes); });
  return kCudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace muster::stand_in
