#pragma once

#include <cstddef>

// Float32 values in about 8 bits each. A block is its largest magnitude m, as a float32, and then
// each value as the nearest multiple of m / 127. A block with an infinity or NaN is all NaN. The
// bits depend neither on the processor nor on the caller's floating-point modes.
namespace muster {

inline constexpr std::size_t kQuantizedBlock = 256;  // Elements; the last block may have fewer.

constexpr std::size_t QuantizedBytes(std::size_t count) {
  return count + (sizeof(float) * ((count + kQuantizedBlock - 1) / kQuantizedBlock));
}

void Quantize(const float* values, std::size_t count, std::byte* blocks);

// values[i] = the blocks' value, plus addends[i] unless that is null. Any bytes are valid blocks.
void Dequantize(const std::byte* blocks, std::size_t count, const float* addends, float* values);

}  // namespace muster
