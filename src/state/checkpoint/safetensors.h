#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/state.h"

namespace muster {

// So that each is aligned for its type with no padding, which the format forbids.
void SortForSafetensors(auto& items, const auto& type_of) {
  std::ranges::stable_sort(items, std::greater(),
                           [&](const auto& item) { return SizeOf(type_of(item)); });
}

// All that comes before the buffers in a safetensors file, which has them in the order given.
// InvalidArgument: it would be longer than the format allows.
absl::StatusOr<std::string> SafetensorsHeader(const State& state, std::int64_t step);

}  // namespace muster
