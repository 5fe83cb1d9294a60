#pragma once

#include <cstddef>
#include <memory>

#include <absl/status/statusor.h>

#include "base/posix.h"

namespace muster {

struct Unmap {
  std::size_t bytes = 0;
  void operator()(std::byte* address) const;
};

// Memory shared with a peer. It has no name, and is gone once neither end maps it.
using Segment = std::unique_ptr<std::byte, Unmap>;

// Zeros, which take no memory until they are touched. Its size is sealed.
absl::StatusOr<UniqueFd> CreateSegmentFile(std::size_t bytes);

// One that starts empty, and can only grow. It is not valid if the system has none to give.
UniqueFd CreateGrowingFile();
absl::Status Grow(const UniqueFd& file, std::size_t bytes);

// Touching a page that a file has lost is SIGBUS.
bool CannotShrink(const UniqueFd& file);

// Refuses a file of another size, or one that could shrink.
absl::StatusOr<Segment> MapSegment(const UniqueFd& file, std::size_t bytes);

}  // namespace muster
