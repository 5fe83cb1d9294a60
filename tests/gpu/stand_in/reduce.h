#pragma once

#include <cstddef>

namespace muster::stand_in {

// As ncclDataType_t and ncclRedOp_t number them.
enum class Type { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16, kF8E4M3, kF8E5M2 };
enum class Reduction { kSum, kProduct, kMax, kMin, kAverage };

std::size_t SizeOf(Type type);

// `terms` has `count` elements of each rank in turn, which are combined in that order.
void Reduce(Type type, Reduction reduction, const std::byte* terms, int ranks, std::size_t count,
            std::byte* result);

}  // namespace muster::stand_in
