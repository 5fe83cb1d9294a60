#pragma once

#include <cstddef>
#include <span>

#include "muster/data_type.h"
#include "muster/reduction.h"

// The arithmetic of reductions. Its bits depend neither on the processor nor on the caller's
// rounding and flush-to-zero modes, and every NaN comes out canonical. Only for types that
// CanReduce().
namespace muster {

struct ReduceSpec {
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // Never kAverage: that is a sum with a divisor.
  int divisor = 1;

  static ReduceSpec Of(DataType type, ReduceOp op, int ranks) {
    return op == ReduceOp::kAverage ? ReduceSpec{type, ReduceOp::kSum, ranks}
                                    : ReduceSpec{type, op};
  }

  // For a part of the operands.
  ReduceSpec Partial() const { return {type, op}; }

  bool rounds() const {
    return IsFloat(type) && (op == ReduceOp::kSum || op == ReduceOp::kProduct);
  }

  // Whether partial results must be kept as float32, to be rounded only once.
  bool widens() const { return rounds() && SizeOf(type) == 2; }
  ReduceSpec Widened() const { return {DataType::kFloat32, op, divisor}; }

  static constexpr bool IsFloat(DataType type) {
    return type == DataType::kFloat32 || type == DataType::kFloat64 || type == DataType::kFloat16 ||
           type == DataType::kBFloat16;
  }
};

// For each element i from `begin` to `end`:
//   result[i] = ((operands[0][i] op operands[1][i]) op operands[2][i] ...) / divisor
// `result` may be one of the operands. 16-bit floats are folded as float32, and rounded at the end.
// `copy`, if given, gets the result too, and may be an operand as well.
void ReduceElements(const ReduceSpec& spec, std::span<const std::byte* const> operands,
                    std::byte* result, std::size_t begin, std::size_t end,
                    std::byte* copy = nullptr);

// From f16 or bf16 to float32, and back to the nearest value, or the even one of two.
void Widen(DataType type, const std::byte* from, std::byte* to, std::size_t count);
void Narrow(DataType type, const std::byte* from, std::byte* to, std::size_t count);

}  // namespace muster
