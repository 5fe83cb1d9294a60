#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstring>

namespace muster {

// Integers travel least significant byte first, at any alignment. So do arrays, as they lie in
// memory.
static_assert(std::endian::native == std::endian::little);

template <std::unsigned_integral T>
void StoreLittleEndian(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <std::unsigned_integral T>
T LoadLittleEndian(const std::byte* from) {
  T value = 0;
  std::memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace muster
