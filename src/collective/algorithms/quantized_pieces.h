#pragma once

#include <array>
#include <cstddef>

#include "collective/algorithms/reduction.h"
#include "collective/kernels/quantize.h"

namespace muster {

// The arithmetic of a quantized allreduce in the fixed order. A chunk's owner adds the others'
// quantized values to its own exact ones, and quantizes the sum. It too takes the result from those
// blocks, so all ranks have the same bits.
class QuantizedPieces {
 public:
  // `wide` has room for the longest piece as float32.
  QuantizedPieces(const Subgroup& subgroup, const Reduction& reduction, std::byte* wide)
      : subgroup_(subgroup), reduction_(reduction), wide_(wide) {}

  ConstBytes Encode(Chunk piece, std::byte* blocks) const {
    Quantize(Values(piece), piece.size(), blocks);
    return {blocks, QuantizedBytes(piece.size())};
  }

  // Of this rank's own chunk. `blocks_of` gives each other rank's values.
  template <typename BlocksOf>
  ConstBytes Fold(Chunk piece, const BlocksOf& blocks_of, std::byte* blocks) const {
    const float* sums = Values(piece);
    for (const int other : subgroup_.others()) {
      Dequantize(blocks_of(other), piece.size(), sums, floats());
      sums = floats();
    }
    if (reduction_.spec.divisor != 1) {
      ReduceElements(reduction_.spec.Widened(), std::array<const std::byte*, 1>{wide_}, wide_, 0,
                     piece.size());
    }
    Quantize(sums, piece.size(), blocks);
    return {blocks, QuantizedBytes(piece.size())};
  }

  void Decode(const std::byte* blocks, Chunk piece) const {
    std::byte* output = reduction_.Output(subgroup_, piece).data();
    const bool widens = reduction_.spec.widens();
    Dequantize(blocks, piece.size(), nullptr, widens ? floats() : reinterpret_cast<float*>(output));
    if (widens) Narrow(reduction_.spec.type, wide_, output, piece.size());
  }

 private:
  float* floats() const { return reinterpret_cast<float*>(wide_); }

  const float* Values(Chunk piece) const {
    const std::byte* input = reduction_.Input(piece).data();
    if (!reduction_.spec.widens()) return reinterpret_cast<const float*>(input);
    Widen(reduction_.spec.type, input, wide_, piece.size());
    return floats();
  }

  const Subgroup& subgroup_;
  const Reduction& reduction_;
  std::byte* const wide_;
};

}  // namespace muster
