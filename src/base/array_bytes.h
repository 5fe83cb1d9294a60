#pragma once

#include <cstddef>
#include <span>

#include "muster/data_type.h"

namespace muster {

inline std::span<std::byte> BytesOf(Array array) {
  return {static_cast<std::byte*>(array.data), array.data != nullptr ? array.bytes() : 0};
}

inline std::span<const std::byte> BytesOf(ConstArray array) {
  return {static_cast<const std::byte*>(array.data), array.data != nullptr ? array.bytes() : 0};
}

}  // namespace muster
