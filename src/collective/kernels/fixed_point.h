#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// The loops of ExactSum, each run with the best instructions that the CPU has.
namespace muster {

// The index of the first value that is NaN or has a magnitude of at least `limit`; else the size.
std::size_t FindOutOfRange(std::span<const float> values, float limit);

// Adds to each sum the integer nearest to its value times 2^fraction_bits, ties to even. That
// integer must fit in 64 bits. Sums wrap.
void AddFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums);

}  // namespace muster
