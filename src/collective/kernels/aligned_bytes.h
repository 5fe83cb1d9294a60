#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace muster {

inline constexpr std::align_val_t kCacheLine{64};

struct AlignedDelete {
  void operator()(std::byte* bytes) const { ::operator delete(bytes, kCacheLine); }
};

using AlignedBytes = std::unique_ptr<std::byte, AlignedDelete>;

// Not cleared, so that pages take memory only once they are used.
inline AlignedBytes AllocateAligned(std::size_t bytes) {
  return AlignedBytes(static_cast<std::byte*>(::operator new(bytes, kCacheLine)));
}

}  // namespace muster
