#pragma once

#include <cstddef>
#include <cstdint>

namespace muster::stand_in {

// A device's address is a host's with this bit set, so the host crashes if it uses one.
inline constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 60;
// What memory holds that nothing has written. As a float of any size it is NaN.
inline constexpr int kGarbage = 0xff;

inline bool IsOnDevice(const void* address) {
  return (reinterpret_cast<std::uintptr_t>(address) & kDeviceBit) != 0;
}

inline std::byte* HostAddress(const void* address) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(address) & ~kDeviceBit);
}

}  // namespace muster::stand_in
