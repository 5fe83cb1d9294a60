#pragma once

#include <cstdint>
#include <span>

// The vector loops of the exact sums.
namespace muster {

struct Magnitudes {
  float smallest;  // Of those that are at least the floor. Infinity if none is.
  float largest;   // NaN if any value is.
};
Magnitudes MagnitudesOf(std::span<const float> values, float floor);

// Adds to each sum the integer nearest to its value times 2^fraction_bits, ties to even. That
// integer must fit in 64 bits. Sums wrap.
void AddFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums);

// The same, as if each sum were zero.
void ToFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums);

// Each sum as a double, times `unit`.
void FromFixedPoint(std::span<const std::int64_t> sums, double unit, float* values);
void FromFixedPoint(std::span<const std::int64_t> sums, double unit, double* values);

}  // namespace muster
