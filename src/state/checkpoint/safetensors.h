#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>

#include "muster/state.h"

namespace muster {

// In rising order of this, each buffer is aligned for its type with no padding, which the format
// forbids.
inline int SafetensorsRank(const StateBuffer& buffer) {
  return -static_cast<int>(SizeOf(buffer.array.type));
}

// All that comes before the buffers in a safetensors file, which has them in the order given.
// InvalidArgument: it would be longer than the format allows.
absl::StatusOr<std::string> SafetensorsHeader(const State& state, std::int64_t step);

}  // namespace muster
