#include "base/huge_pages.h"

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <utility>

namespace muster {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;
// glibc maps a block of this size by itself, so the advice ends with the string.
constexpr std::size_t kLeastMapped = std::size_t{32} << 20U;
constexpr std::size_t kLeastKept = std::size_t{64} << 10U;

std::atomic<std::string*> kept = nullptr;  // A lock might be held at a fork.

}  // namespace

void KeepForReuse(std::string text) {
  if (text.capacity() < kLeastKept || text.capacity() > kLeastMapped) return;
  text.clear();
  delete kept.exchange(new std::string(std::move(text)));
}

std::string StringWithRoomFor(std::size_t bytes) {
  if (const std::unique_ptr<std::string> old(bytes >= kLeastKept ? kept.exchange(nullptr)
                                                                 : nullptr);
      old != nullptr) {
    if (bytes <= old->capacity() && old->capacity() <= bytes + (bytes / 8)) return std::move(*old);
    KeepForReuse(std::move(*old));
  }
  std::string text;
  text.reserve(bytes);
  void* start = text.data();
  if (bytes >= kLeastMapped && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes - (bytes % kHugePage), MADV_HUGEPAGE);
  }
  return text;
}

}  // namespace muster
