#pragma once

#include <cstdint>

namespace muster {

// Of quorum ids and admissions. Members report them back, and one that is higher is refused.
inline constexpr std::uint64_t kMaxCounter = (std::uint64_t{1} << 63U) - 1;

}  // namespace muster
