#include "state/device_copy.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>

#include <absl/cleanup/cleanup.h>
#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>

#include "base/status.h"

namespace muster {
namespace {

constexpr std::size_t kPinnedBytes = std::size_t{1} << 20U;

// From cuda.h.
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureModeRelaxed = 2;

// A function of the driver's API, by its symbol. Every one returns zero for success.
class DriverCall {
 public:
  explicit DriverCall(const char* name) : name_(name), function_(Find(name)) {}

  template <typename... Arguments>
  absl::Status operator()(Arguments... arguments) const {
    if (function_ == nullptr) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the state is on a GPU, and there is no CUDA driver (libcuda.so.1) with %s", name_));
    }
    const int result = reinterpret_cast<int (*)(Arguments...)>(function_)(arguments...);
    if (result == 0) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrFormat(
        "the state on the GPU is out of reach: %s gave CUDA error %d", name_, result));
  }

 private:
  static void* Find(const char* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library == nullptr ? nullptr : dlsym(library, name);
  }

  const char* name_;
  void* function_;
};

struct Driver {
  DriverCall init{"cuInit"};
  DriverCall get_device{"cuDeviceGet"};
  DriverCall retain_context{"cuDevicePrimaryCtxRetain"};
  DriverCall push_context{"cuCtxPushCurrent_v2"};
  DriverCall pop_context{"cuCtxPopCurrent_v2"};
  DriverCall exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverCall create_stream{"cuStreamCreate"};
  DriverCall allocate_pinned{"cuMemHostAlloc"};
  DriverCall to_host{"cuMemcpyDtoHAsync_v2"};
  DriverCall to_device{"cuMemcpyHtoDAsync_v2"};
  DriverCall synchronize{"cuStreamSynchronize"};
};

// What the copies of one device share. It lasts as long as the process.
struct Staging {
  std::mutex mutex;
  void* context = nullptr;
  void* stream = nullptr;
  std::byte* pinned = nullptr;
};

Staging& StagingOf(int device) {
  static auto* const mutex = new std::mutex;
  static auto* const all = new std::map<int, Staging>;
  const std::lock_guard lock(*mutex);
  return (*all)[device];
}

// Calls `copy` for each piece, with its offset and its part of the pinned memory.
using CopyPiece =
    absl::FunctionRef<absl::Status(const Driver&, void* stream, std::size_t, std::span<std::byte>)>;
absl::Status InPieces(int device, std::size_t bytes, CopyPiece copy) {
  static const Driver driver;
  Staging& staging = StagingOf(device);
  const std::lock_guard lock(staging.mutex);
  if (staging.context == nullptr) {
    int handle = 0;
    MUSTER_RETURN_IF_ERROR(driver.init(0U));
    MUSTER_RETURN_IF_ERROR(driver.get_device(&handle, device));
    MUSTER_RETURN_IF_ERROR(driver.retain_context(&staging.context, handle));
  }
  MUSTER_RETURN_IF_ERROR(driver.push_context(staging.context));
  // Or these calls would spoil a CUDA graph that the program's thread is capturing.
  int mode = kCaptureModeRelaxed;
  const absl::Status relaxed = driver.exchange_capture_mode(&mode);
  const absl::Cleanup restore = [&] {
    if (relaxed.ok()) driver.exchange_capture_mode(&mode).IgnoreError();
    void* popped = nullptr;
    driver.pop_context(&popped).IgnoreError();
  };
  MUSTER_RETURN_IF_ERROR(relaxed);
  if (staging.stream == nullptr)
    MUSTER_RETURN_IF_ERROR(driver.create_stream(&staging.stream, kStreamNonBlocking));
  if (staging.pinned == nullptr)
    MUSTER_RETURN_IF_ERROR(driver.allocate_pinned(&staging.pinned, kPinnedBytes, 0U));
  for (std::size_t offset = 0; offset < bytes; offset += kPinnedBytes) {
    MUSTER_RETURN_IF_ERROR(copy(driver, staging.stream, offset,
                                {staging.pinned, std::min(kPinnedBytes, bytes - offset)}));
  }
  return absl::OkStatus();
}

std::uint64_t AddressOf(const std::byte* byte) { return reinterpret_cast<std::uintptr_t>(byte); }

}  // namespace

absl::Status CopyFromDevice(int device, std::span<const std::byte> from, std::span<std::byte> to) {
  return InPieces(device, to.size(), [&](auto& driver, void* stream, auto offset, auto pinned) {
    MUSTER_RETURN_IF_ERROR(
        driver.to_host(pinned.data(), AddressOf(from.data()) + offset, pinned.size(), stream));
    MUSTER_RETURN_IF_ERROR(driver.synchronize(stream));
    std::ranges::copy(pinned, to.data() + offset);
    return absl::OkStatus();
  });
}

absl::Status CopyToDevice(int device, std::span<const std::byte> from, std::span<std::byte> to) {
  return InPieces(device, to.size(), [&](auto& driver, void* stream, auto offset, auto pinned) {
    std::copy_n(from.data() + offset, pinned.size(), pinned.data());
    MUSTER_RETURN_IF_ERROR(
        driver.to_device(AddressOf(to.data()) + offset, pinned.data(), pinned.size(), stream));
    return driver.synchronize(stream);
  });
}

}  // namespace muster
