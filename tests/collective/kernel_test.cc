#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include <gmock/gmock.h>
#include <hwy/targets.h>

#include "collective/kernels/quantize.h"
#include "collective/kernels/reduce.h"
#include "oracle.h"

namespace muster::test {
namespace {

// Runs on each instruction set that this machine has.
class KernelTest : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};
INSTANTIATE_TEST_SUITE_P(, KernelTest, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& each) { return hwy::TargetName(each.param); });

void CheckReduce(DataType type, ReduceOp op, int ranks, std::size_t begin) {
  constexpr std::size_t kLength = 300;
  std::vector<Values> inputs = DrawInputs(ranks, type, kLength, begin);
  const std::size_t end = kLength - (2 * begin);
  Values expected = inputs.back();
  for (std::size_t i = begin; i < end; ++i) ReduceElement(inputs, op, 0, i, expected);

  std::vector<const std::byte*> operands(ranks);
  std::ranges::transform(inputs, operands.begin(), &Values::data);
  ReduceElements(ReduceSpec::Of(type, op, ranks), operands, inputs.back().data(), begin, end);
  ASSERT_TRUE(SameBits(inputs.back(), expected))
      << "op " << static_cast<int>(op) << " of " << ranks;
}

TEST_P(KernelTest, FoldsEveryTypeWithEveryOperationLikeTheOracle) {
  for (const DataType type : kReducibleTypes) {
    for (const ReduceOp op : kReduceOps) {
      // Every length of tail, at every misalignment.
      for (std::size_t begin = 0; begin <= 17; ++begin) {
        ASSERT_NO_FATAL_FAILURE(CheckReduce(type, op, 1 + static_cast<int>(begin % 4), begin));
      }
    }
  }
}

TEST_P(KernelTest, WidensEverySixteenBitValueExactly) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    Values halves(type, 0x10000);
    Values expected(DataType::kFloat32, halves.size());
    for (std::size_t i = 0; i < halves.size(); ++i) {
      halves.set_bits(i, i);
      expected.set_number(i, halves.number(i));
    }
    Values wide(DataType::kFloat32, halves.size());
    Widen(type, halves.data(), wide.data(), halves.size());
    EXPECT_TRUE(SameBits(wide, expected));
  }
}

TEST_P(KernelTest, NarrowsToTheNearestValueOnBothSidesOfEveryTie) {
  // Every tie of either format is a multiple of 2^12 in float32's bits.
  Values wide(DataType::kFloat32, 3 << 20);
  for (std::size_t i = 0; i < wide.size(); ++i) wide.set_bits(i, ((i / 3) << 12) + (i % 3) - 1);
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    Values expected(type, wide.size());
    for (std::size_t i = 0; i < wide.size(); ++i) expected.set_number(i, wide.number(i));
    Values halves(type, wide.size());
    Narrow(type, wide.data(), halves.data(), wide.size());
    EXPECT_TRUE(SameBits(halves, expected));
  }
}

TEST_P(KernelTest, QuantizesAsTheManualStates) {
  constexpr std::size_t kCount = (40 * kQuantizedBlock) + 77;
  std::mt19937 random(1);
  std::vector<float> values(kCount);
  for (std::size_t i = 0; i < kCount; ++i) {
    // From subnormal blocks to those near the largest float.
    const auto exponent = static_cast<int>(i / kQuantizedBlock * 27 / 4) - 143;
    values[i] = std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random), exponent);
  }
  std::vector<float> expected;
  for (std::size_t first = 0; first < kCount; first += kQuantizedBlock) {
    const auto block = std::span(values).subspan(first, std::min(kQuantizedBlock, kCount - first));
    const float largest = std::fabs(std::ranges::max(block, {}, fabsf));
    for (const float value : block) {
      expected.push_back(std::nearbyint(value / largest * 127) / 127 * largest);
    }
  }
  std::vector<std::byte> blocks(QuantizedBytes(kCount));
  Quantize(values.data(), kCount, blocks.data());
  Dequantize(blocks.data(), kCount, nullptr, values.data());
  EXPECT_EQ(values, expected);

  // A fused multiply-add would round these sums differently.
  std::ranges::transform(values, values.begin(), [](float value) { return value / 3; });
  std::ranges::transform(values, expected, expected.begin(), std::plus());
  Dequantize(blocks.data(), kCount, values.data(), values.data());
  EXPECT_EQ(values, expected);
}

}  // namespace
}  // namespace muster::test
