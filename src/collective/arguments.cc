#include "collective/arguments.h"

#include <cstdint>
#include <utility>

#include "collective/kernels/reduce.h"
#include "muster/communicator.h"

namespace muster {
namespace {

std::uintptr_t AddressOf(const ConstArray& array) {
  return reinterpret_cast<std::uintptr_t>(array.data);
}

const char* FlawOf(const ConstArray& array) {
  const std::size_t width = SizeOf(array.type);
  if (width == 0) return "has an unknown type";
  if (array.count == 0) return nullptr;
  if (array.count > Communicator::kMaxCount) return "is too large: the limit is 2^40 - 1 elements";
  if (array.data == nullptr) return "is null";
  return (AddressOf(array) & (width - 1)) != 0 ? "is not aligned for its type" : nullptr;
}

}  // namespace

Arguments& Arguments::Elements(const char* what, const ConstArray& array) {
  const char* flaw = FlawOf(array);
  return Require(flaw == nullptr, "the %s %s", what, flaw);
}

Arguments& Arguments::Rank(const char* what, int rank) {
  return Require(rank >= 0 && rank < ranks_, "the %s is %d, and must be a rank from 0 to %d", what,
                 rank, ranks_ - 1);
}

Arguments& Arguments::Reducible(const ConstArray& array, const ReduceOptions& options) {
  Require(options.op <= ReduceOp::kAverage,
          "the operation is not sum, average, product, min or max");
  Require(options.order <= ReduceOrder::kFast, "the order is neither fixed nor fast");
  Require(CanReduce(array.type) || array.count == 0, "the type must be a number's");
  if (!options.quantized) return *this;
  Require(options.op == ReduceOp::kSum || options.op == ReduceOp::kAverage,
          "only a sum or an average can be quantized");
  return Require(ReduceSpec::IsFloat(array.type) && array.type != DataType::kFloat64,
                 "only f32, f16 and bf16 can be quantized");
}

Arguments& Arguments::Length(const char* what, const ConstArray& array, std::size_t count,
                             const char* rule) {
  return Require(array.count == count, "the %s has %d elements, and must have %d: %s", what,
                 array.count, count, rule);
}

Arguments& Arguments::Divisible(const char* what, const ConstArray& array) {
  return Require(array.count % static_cast<std::size_t>(ranks_) == 0,
                 "the %s has %d elements, which %d ranks cannot share equally", what, array.count,
                 ranks_);
}

Arguments& Arguments::Counts(const char* what, std::span<const std::size_t> counts,
                             const ConstArray& array) {
  Require(std::cmp_equal(counts.size(), ranks_),
          "the %s has %d counts, and must have one for each of %d ranks", what, counts.size(),
          ranks_);
  std::size_t sum = 0;
  for (const std::size_t count : counts) {
    Require(count <= Communicator::kMaxCount, "a count is negative or too large");
    sum += count;
  }
  return Length(what, array, sum, "the sum of its counts");
}

Arguments& Arguments::Pair(const ConstArray& input, const ConstArray& output,
                           std::optional<std::size_t> place) {
  Elements("input", input).Elements("output", output);
  Require(input.type == output.type, "the input is %s, but the output is %s", NameOf(input.type),
          NameOf(output.type));
  return Apart(input, output, place);
}

Arguments& Arguments::Apart(const ConstArray& input, const ConstArray& output,
                            std::optional<std::size_t> place) {
  const auto& [shorter, longer] =
      input.bytes() <= output.bytes() ? std::pair(input, output) : std::pair(output, input);
  const bool apart = shorter.count == 0 ||
                     AddressOf(shorter) + shorter.bytes() <= AddressOf(longer) ||
                     AddressOf(longer) + longer.bytes() <= AddressOf(shorter);
  if (!place) return Require(apart, "the input and the output overlap");
  return Require(apart || AddressOf(shorter) == AddressOf(longer) + (*place * SizeOf(longer.type)),
                 "the input and the output overlap, but not exactly in this rank's part");
}

}  // namespace muster
