#pragma once

#include <cstdint>

namespace muster {

// How many more bytes this process could use without running into the host's limit, or that of its
// control group. Zero if that cannot be told.
std::uint64_t AvailableMemory();

}  // namespace muster
