#pragma once

#include <bit>
#include <cstdint>
#include <span>

// The vector loops of the exact sums.
namespace muster {

// Magnitudes order as their bits do, with NaN last. So by default it has all values.
struct MagnitudeRange {
  std::int32_t least = 0;
  std::int32_t last = INT32_MAX;

  MagnitudeRange From(float magnitude) const {
    return {std::bit_cast<std::int32_t>(magnitude), last};
  }
  MagnitudeRange Below(float magnitude) const {
    return {least, std::bit_cast<std::int32_t>(magnitude) - 1};
  }
};

struct Magnitudes {
  float smallest;  // Of those in the range. Infinity if none is.
  float largest;   // Of those in it or below it. NaN if any of them is.
};
Magnitudes MagnitudesOf(std::span<const float> values, MagnitudeRange range);

// Adds to each sum the integer nearest to its value times 2^fraction_bits, ties to even. That
// integer must fit in 64 bits. Sums wrap. A value outside the range counts as zero, and so does
// each sum if they are to be `replaced`.
void AddFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums,
                   MagnitudeRange range = {}, bool replaced = false);

// Each sum as a double, times `unit`.
void FromFixedPoint(std::span<const std::int64_t> sums, double unit, float* values);
void FromFixedPoint(std::span<const std::int64_t> sums, double unit, double* values);

}  // namespace muster
