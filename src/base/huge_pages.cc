#include "base/huge_pages.h"

#include <sys/mman.h>

#include <memory>

namespace muster {

std::string StringWithRoomFor(std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  // glibc maps a block of this size by itself, so the advice ends with the string.
  constexpr std::size_t kLeastMapped = std::size_t{32} << 20U;
  std::string text;
  text.reserve(bytes);
  void* start = text.data();
  if (bytes >= kLeastMapped && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes - (bytes % kHugePage), MADV_HUGEPAGE);
  }
  return text;
}

}  // namespace muster
