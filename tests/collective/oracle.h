#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <gtest/gtest.h>

#include "muster/data_type.h"
#include "muster/reduction.h"

// The contract of the reductions, stated one element at a time and sharing no code with the
// library.
namespace muster::test {

// Elements of any type, as their bits.
class Values {
 public:
  Values(DataType type, std::size_t count);

  DataType type() const { return type_; }
  std::size_t size() const { return count_; }
  std::uint64_t bits(std::size_t i) const;
  void set_bits(std::size_t i, std::uint64_t bits);

  // For the floating-point types. Setting rounds to the nearest, and makes NaN canonical.
  double number(std::size_t i) const;
  void set_number(std::size_t i, double number);

  Array array() { return {words_.data(), count_, type_}; }
  Array part(std::size_t begin, std::size_t count);
  std::byte* data() { return reinterpret_cast<std::byte*>(words_.data()); }
  Values Slice(std::size_t begin, std::size_t count) const;

 private:
  DataType type_;
  std::size_t count_;
  std::vector<std::uint64_t> words_;
};

inline constexpr std::array kReducibleTypes = {
    DataType::kFloat32, DataType::kFloat64, DataType::kFloat16, DataType::kBFloat16,
    DataType::kInt8,    DataType::kUint8,   DataType::kInt16,   DataType::kUint16,
    DataType::kInt32,   DataType::kUint32,  DataType::kInt64,   DataType::kUint64};

inline constexpr std::array kReduceOps = {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kProduct,
                                          ReduceOp::kMin, ReduceOp::kMax};

bool IsFloat(DataType type);

// By rank. Mostly values whose result shows the order, and often the awkward ones.
std::vector<Values> DrawInputs(int ranks, DataType type, std::size_t count, std::uint64_t seed);

// Signed powers of two up to four, whose sums and products are exact in any order.
std::vector<Values> DrawExactInputs(int ranks, DataType type, std::size_t count,
                                    std::uint64_t seed);

// Element `i` of all inputs, folded from rank `first` on, into element `i` of `result`.
void ReduceElement(std::span<const Values> inputs, ReduceOp op, std::size_t first, std::size_t i,
                   Values& result);

// What an allreduce must give.
Values Reduced(std::span<const Values> inputs, ReduceOp op);

// The length of each rank's chunk.
std::vector<std::size_t> ChunkLengths(std::size_t count, std::size_t ranks);

testing::AssertionResult SameBits(const Values& actual, const Values& expected);

// Runs a RapidCheck property with a fixed seed.
testing::AssertionResult Holds(int cases, const std::function<void()>& property);

}  // namespace muster::test
