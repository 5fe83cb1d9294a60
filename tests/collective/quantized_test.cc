#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <random>
#include <vector>

#include <gmock/gmock.h>

#include "muster/communicator.h"
#include "oracle.h"
#include "world.h"

namespace muster::test {
namespace {

constexpr std::size_t kBlock = 256;

// Magnitudes vary from block to block and from rank to rank.
std::vector<Values> DrawGradients(int ranks, DataType type, std::size_t count) {
  std::mt19937 random(count);
  std::vector<Values> inputs(ranks, Values(type, count));
  for (Values& input : inputs) {
    int exponent = 0;
    for (std::size_t i = 0; i < count; ++i) {
      if (i % 1000 == 0) exponent = static_cast<int>(random() % 12) - 6;
      input.set_number(i, std::ldexp(std::normal_distribution<double>()(random), exponent));
    }
  }
  return inputs;
}

// Every rank's result, which must be the same.
Values Quantized(Links links, std::vector<Values> values, ReduceOp op = ReduceOp::kSum) {
  World world = Connected(static_cast<int>(values.size()), links);
  EXPECT_ALL_OK(world.Run([&](Communicator& comm) {
    return comm.Allreduce(values[comm.rank()].array(), {.op = op, .quantized = true});
  }));
  for (const Values& result : values) EXPECT_TRUE(SameBits(result, values[0]));
  return values[0];
}

// The largest error in the block, as a fraction of the manual's bound.
double ErrorInBlock(const std::vector<Values>& inputs, const Values& result, double divisor,
                    std::size_t begin, std::size_t end) {
  double magnitudes = 0;
  for (const Values& input : inputs) {
    double largest = 0;
    for (std::size_t i = begin; i < end; ++i)
      largest = std::max(largest, std::fabs(input.number(i)));
    magnitudes += largest;
  }
  const double rounding = result.type() == DataType::kFloat32 ? 0 : 0x1p-8;
  double worst = 0;
  for (std::size_t i = begin; i < end; ++i) {
    double sum = 0;
    for (const Values& input : inputs) sum += input.number(i);
    const double bound = (magnitudes / divisor / 126) + (rounding * std::fabs(result.number(i)));
    worst = std::max(worst, std::fabs(result.number(i) - (sum / divisor)) / bound);
  }
  return worst;
}

double WorstError(const std::vector<Values>& inputs, const Values& result, double divisor) {
  double worst = 0;
  std::size_t chunk = 0;
  for (const std::size_t length : ChunkLengths(result.size(), inputs.size())) {
    for (std::size_t begin = chunk; begin < chunk + length; begin += kBlock) {
      worst = std::max(worst, ErrorInBlock(inputs, result, divisor, begin,
                                           std::min(begin + kBlock, chunk + length)));
    }
    chunk += length;
  }
  return worst;
}

TEST(QuantizedTest, StaysWithinItsBoundWithTheSameBitsOnEveryRankAndLink) {
  for (const int ranks : {2, 5, 16}) {
    for (const DataType type : {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16}) {
      for (const std::size_t count : {0, 3, 9'001}) {
        const std::vector<Values> inputs = DrawGradients(ranks, type, count);
        const ReduceOp op = count % 2 == 0 || ranks == 5 ? ReduceOp::kAverage : ReduceOp::kSum;
        const Values result = Quantized(Links::kMixed, inputs, op);
        EXPECT_LE(WorstError(inputs, result, op == ReduceOp::kSum ? 1 : ranks), 1);
        EXPECT_TRUE(SameBits(Quantized(Links::kShm, inputs, op), result));
      }
    }
  }
}

TEST(QuantizedTest, StaysWithinItsBoundThroughMorePiecesThanItHolds) {
  const std::vector<Values> inputs = DrawGradients(3, DataType::kFloat32, 2'100'001);
  const double worst = WorstError(inputs, Quantized(Links::kMixed, inputs), 1);
  EXPECT_LE(worst, 1);
  EXPECT_GT(worst, 0.5) << "the bound is loose, or nothing was quantized";
}

TEST(QuantizedTest, AnInfinityOrNanOnAnyRankMakesItsBlockNanAndNoOther) {
  std::vector<Values> inputs = DrawGradients(2, DataType::kFloat32, 4 * kBlock);
  inputs[0].set_number(3, std::numeric_limits<double>::infinity());
  inputs[0].set_bits((2 * kBlock) + 3, 0xffc12345);
  const Values result = Quantized(Links::kShm, inputs);
  for (std::size_t i = 0; i < result.size(); ++i) {
    ASSERT_EQ(result.bits(i) == 0x7fc00000, i / kBlock % 2 == 0) << i;
  }
}

TEST(QuantizedTest, ZerosStayZeroAndARankAloneKeepsItsValues) {
  const Values zeros(DataType::kFloat32, 600);
  EXPECT_TRUE(SameBits(Quantized(Links::kShm, {zeros, zeros}), zeros));
  const std::vector<Values> alone = DrawGradients(1, DataType::kFloat32, 600);
  EXPECT_TRUE(SameBits(Quantized(Links::kShm, alone), alone[0]));
}

}  // namespace
}  // namespace muster::test
