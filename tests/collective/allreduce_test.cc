// Results that the manual spells out, worked by hand.

#include <bit>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include <gmock/gmock.h>

#include "muster/communicator.h"
#include "oracle.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::Each;

template <typename T>
using ByRank = std::vector<std::vector<T>>;

template <typename T>
ByRank<T> Allreduced(ByRank<T> values, const ReduceOptions& options = {},
                     DataType type = DataTypeOf(static_cast<T*>(nullptr))) {
  World world = Connected(static_cast<int>(values.size()), Links::kMixed);
  EXPECT_ALL_OK(world.Run([&](Communicator& comm) {
    return comm.Allreduce({values[comm.rank()].data(), values[comm.rank()].size(), type}, options);
  }));
  return values;
}

TEST(AllreduceTest, StartsEachChunkAtItsOwnRank) {
  // Only the order that cancels the two large values first keeps the one: that of chunk 0, which is
  // the longer one.
  EXPECT_THAT(
      Allreduced<float>({std::vector(4, 1e30F), std::vector(4, -1e30F), std::vector(4, 1.F)}),
      Each(std::vector<float>{1, 1, 0, 0}));
}

TEST(AllreduceTest, IntegerSumsAndProductsWrap) {
  using Limits = std::numeric_limits<std::int64_t>;
  EXPECT_THAT(Allreduced<std::int64_t>({{Limits::max(), Limits::min()}, {1, -1}}),
              Each(std::vector{Limits::min(), Limits::max()}));
  EXPECT_THAT(Allreduced<std::int8_t>({{16, -3}, {8, 5}}, {.op = ReduceOp::kProduct}),
              Each(std::vector<std::int8_t>{-128, -15}));
}

TEST(AllreduceTest, AnAverageOfIntegersIsRoundedTowardZero) {
  EXPECT_THAT(Allreduced<std::int32_t>({{3, -3}, {4, -4}}, {.op = ReduceOp::kAverage}),
              Each(std::vector{3, -3}));
}

TEST(AllreduceTest, MinAndMaxPropagateNanInOneFormAndPutNegativeZeroBelowZero) {
  constexpr std::uint32_t kOddNan = 0xffc12345;
  constexpr std::uint32_t kNan = 0x7fc00000;
  constexpr std::uint32_t kMinusZero = 0x80000000;
  constexpr auto kOne = std::bit_cast<std::uint32_t>(1.F);
  const ByRank<std::uint32_t> bits = {{kOddNan, kOne, kMinusZero, 0},
                                      {kOne, kOddNan, 0, kMinusZero}};
  EXPECT_THAT(Allreduced(bits, {.op = ReduceOp::kMax}, DataType::kFloat32),
              Each(std::vector<std::uint32_t>{kNan, kNan, 0, 0}));
  EXPECT_THAT(Allreduced(bits, {.op = ReduceOp::kMin}, DataType::kFloat32),
              Each(std::vector{kNan, kNan, kMinusZero, kMinusZero}));
}

TEST(AllreduceTest, SixteenBitFloatsAreRoundedOnlyOnce) {
  // In bf16, 256 + 1 is 256. In f16, 2048 + 1 is 2048, and twice 60000 is infinite.
  EXPECT_THAT(Allreduced<std::uint16_t>({{0x4380}, {0x3f80}, {0x3f80}}, {}, DataType::kBFloat16),
              Each(std::vector<std::uint16_t>{0x4381}));
  EXPECT_THAT(Allreduced<std::uint16_t>({{0x6800}, {0x3c00}, {0x3c00}}, {}, DataType::kFloat16),
              Each(std::vector<std::uint16_t>{0x6801}));
  EXPECT_THAT(Allreduced<std::uint16_t>({{0x7b53}, {0x7b53}}, {.op = ReduceOp::kAverage},
                                        DataType::kFloat16),
              Each(std::vector<std::uint16_t>{0x7b53}));
}

TEST(AllreduceTest, ARanksRoundingModeChangesNothingAndIsKept) {
  World world = Connected(2, Links::kShm);
  ByRank<float> values = {{1}, {1e-20F}};
  EXPECT_ALL_OK(world.Run([&values](Communicator& comm) {
    const int mode = comm.rank() == 0 ? FE_UPWARD : FE_TONEAREST;
    std::fesetround(mode);
    absl::Status status = comm.Allreduce(values[comm.rank()]);
    EXPECT_EQ(std::fegetround(), mode);
    return status;
  }));
  EXPECT_EQ(values, (ByRank<float>{{1}, {1}}));
}

TEST(AllreduceTest, TheFastOrderGivesEveryRankTheSameBitsFromRunToRun) {
  const std::vector<Values> inputs = DrawInputs(6, DataType::kFloat32, 5'000, 1);
  for (const Algorithm algorithm : {Algorithm::kTree, Algorithm::kPerHost, Algorithm::kHalving}) {
    std::vector<Values> results;
    for (int run = 0; run < 2; ++run) {
      World world(6, Links::kMixed);
      for (int rank = 0; rank < 6; ++rank) world.options(rank).algorithm = algorithm;
      ASSERT_ALL_OK(world.Connect());
      std::vector<Values> values = inputs;
      ASSERT_ALL_OK(world.Run([&values](Communicator& comm) {
        return comm.Allreduce(values[comm.rank()].array(), {.order = ReduceOrder::kFast});
      }));
      results.insert(results.end(), values.begin(), values.end());
    }
    for (const Values& result : results) EXPECT_TRUE(SameBits(result, results[0]));
    EXPECT_FALSE(SameBits(results[0], Reduced(inputs, ReduceOp::kSum)))
        << "the order is the fixed one";
  }
}

}  // namespace
}  // namespace muster::test
