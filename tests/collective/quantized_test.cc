#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <random>
#include <vector>

#include <gmock/gmock.h>

#include "muster/communicator.h"
#include "oracle.h"
#include "trial.h"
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
Values Quantized(Links links, std::vector<Values> values, ReduceOp op = ReduceOp::kSum,
                 Algorithm algorithm = Algorithm::kScatter) {
  World world = Forced(static_cast<int>(values.size()), links, algorithm);
  const ReduceOrder order = algorithm > Algorithm::kTree ? ReduceOrder::kFast : ReduceOrder::kFixed;
  EXPECT_ALL_OK(world.Run([&](Communicator& comm) {
    return comm.Allreduce(values[comm.rank()].array(), {op, order, true});
  }));
  EXPECT_TRUE(values.size() == 1 || LastAlgorithm(world) == algorithm);
  for (const Values& result : values) EXPECT_TRUE(SameBits(result, values[0]));
  return values[0];
}

// The largest error in the block, as a fraction of the manual's bound.
double ErrorInBlock(const std::vector<Values>& inputs, const Values& result, double divisor,
                    std::size_t begin, std::size_t end, double steps = 126) {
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
    const double bound = (magnitudes / divisor / steps) + (rounding * std::fabs(result.number(i)));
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
        EXPECT_TRUE(SameBits(Quantized(Links::kShm, inputs, op, Algorithm::kLogScatter), result));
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

TEST(QuantizedTest, LogarithmicRoundsGiveTheSameBitsThroughSeveralPieces) {
  const std::vector<Values> inputs = DrawGradients(2, DataType::kFloat32, 4'200'001);
  EXPECT_TRUE(SameBits(Quantized(Links::kTcp, inputs, ReduceOp::kSum, Algorithm::kLogScatter),
                       Quantized(Links::kShm, inputs)));
}

// As a fraction of the manual's bound, for magnitudes that do not vary along the array.
double WorstErrorInAnyOrder(const std::vector<Values>& inputs, const Values& result,
                            double divisor) {
  const double rounds = std::ceil(std::log2(inputs.size()));
  return ErrorInBlock(inputs, result, divisor, 0, result.size(), 250 / (rounds + 1));
}

TEST(QuantizedTest, InAnyOrderStaysWithinItsOwnBound) {
  for (const Algorithm algorithm : {Algorithm::kHalving, Algorithm::kPerHost}) {
    for (const auto& [ranks, count] :
         {std::pair(3, 0), {3, 1}, {5, 400'001}, {13, 777}, {16, 9'001}}) {
      for (const DataType type : {DataType::kFloat32, DataType::kBFloat16}) {
        std::mt19937 random(count);
        std::vector<Values> inputs(ranks, Values(type, count));
        for (Values& input : inputs) {
          for (int i = 0; i < count; ++i) input.set_number(i, 1 + (random() % 1000 / 1000.0));
        }
        const ReduceOp op = ranks % 2 == 0 ? ReduceOp::kSum : ReduceOp::kAverage;
        const Values result = Quantized(Links::kMixed, inputs, op, algorithm);
        EXPECT_LE(WorstErrorInAnyOrder(inputs, result, op == ReduceOp::kSum ? 1 : ranks), 1);
      }
    }
  }
}

TEST(QuantizedTest, ManyRanksOpenNoFurtherLink) {
  World world = Connected(20, Links::kTcp);
  const auto sockets = [] {
    return std::ranges::count_if(
        OpenFiles(), [](const auto& file) { return file.second.starts_with("socket:"); });
  };
  const auto before = sockets();
  for (const ReduceOrder order : {ReduceOrder::kFixed, ReduceOrder::kFast}) {
    EXPECT_TRUE(KeepsTheContract(world, {.count = 20'000, .order = order, .quantized = true}));
  }
  EXPECT_LE(sockets(), before);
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
