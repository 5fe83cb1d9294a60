#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "base/posix.h"

namespace muster::launch {

// A free TCP port, kept for a worker to listen on. While this lives, the kernel gives the port to
// no one who asks for a free one, and only a socket with SO_REUSEADDR, such as torch's, can bind
// it.
struct ReservedPort {
  static absl::StatusOr<ReservedPort> Take();

  std::uint16_t number = 0;
  UniqueFd socket;  // Bound, and never listening.
};

}  // namespace muster::launch
