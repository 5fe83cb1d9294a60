#pragma once

#include <cstddef>
#include <span>

#include <absl/status/status.h>

// Copies between the host and a CUDA device, through 1 MiB of pinned memory and a stream that does
// not wait for the program's. Both return once the copy is done. The driver is loaded on first use,
// so Muster needs no CUDA to build or to run. Thread-safe.
//   FailedPrecondition: there is no driver, or a call of it has failed.
namespace muster {

absl::Status CopyFromDevice(int device, std::span<const std::byte> from, std::span<std::byte> to);
absl::Status CopyToDevice(int device, std::span<const std::byte> from, std::span<std::byte> to);

}  // namespace muster
