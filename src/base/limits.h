#pragma once

#include <cstddef>
#include <cstdint>

namespace muster {

// Ranks run from zero to one below this.
inline constexpr int kMaxRanks = 1 << 20;

inline constexpr std::int64_t kMaxSteps = std::int64_t{1} << 60;

// Of quorum ids and admissions. Members report them back, and one that is higher is refused.
inline constexpr std::uint64_t kMaxCounter = (std::uint64_t{1} << 63U) - 1;

// Longer reasons and other free text from a peer are cut to this.
inline constexpr std::size_t kMaxReasonBytes = 1024;

// A replica's or a host's name is cut to this.
inline constexpr std::size_t kMaxNameBytes = 256;

// A worker's stack is cut to this.
inline constexpr std::size_t kMaxStackBytes = 8192;

// "host:port", with a host name as long as DNS allows.
inline constexpr std::size_t kMaxAddressBytes = 262;

// How many replicas one program may run in turn.
inline constexpr int kMaxStages = 10'000;

}  // namespace muster
