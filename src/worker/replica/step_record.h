#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "muster/data_type.h"
#include "muster/reduction.h"

// How a step's calls stand in the log that goes to a learner.
namespace muster {

using GatheredBytes = std::vector<std::vector<std::byte>>;

inline constexpr std::uint64_t kGatherCall = 0;
std::uint64_t CallOf(const Array& array, const ReduceOptions& options);

// Each part follows its length.
std::vector<std::byte> Concatenate(const GatheredBytes& parts);
absl::StatusOr<GatheredBytes> Separate(std::span<const std::byte> bytes, int parts);

}  // namespace muster
