#pragma once

#include <cstdint>
#include <span>

#include "collective/algorithms/cost_model.h"

namespace muster {

// Where a rank runs.
struct RankLocation {
  std::uint64_t machine = 0;  // Equal for ranks with one kernel and one network namespace.
  int processors = 1;         // That machine's.
  int host = 0;               // Equal for ranks that share memory.
};

// All but `host`, which only the links can tell.
RankLocation OwnLocation();

// Of the ranks at `positions`, where `locations` has every rank's.
Topology TopologyOf(std::span<const RankLocation> locations, std::span<const int> positions);

// A hash that is the same in every process.
std::uint64_t Mix(std::uint64_t hash, std::uint64_t value);

}  // namespace muster
