#pragma once

#include <compare>
#include <cstdint>

namespace muster {

// This rank's part of a replica.
struct Shard {
  int index = 0;
  int count = 1;

  friend bool operator==(const Shard&, const Shard&) = default;
};

// `tag` names the exact version, so shards of different writers never mix. Later steps are greater.
struct CheckpointId {
  std::int64_t step = 0;
  std::uint64_t tag = 0;

  friend auto operator<=>(const CheckpointId&, const CheckpointId&) = default;
};

}  // namespace muster
