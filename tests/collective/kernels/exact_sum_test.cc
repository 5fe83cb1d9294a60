#include "muster/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <sstream>
#include <vector>

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include "support/status.h"

namespace muster {
namespace {

using absl::StatusCode;
using test::StatusIs;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Floats = std::vector<float>;
using Integers = std::vector<std::int64_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

std::span<std::int64_t> IntegersOf(ExactSum& sum) {
  return {static_cast<std::int64_t*>(sum.array().data), sum.array().count};
}

Integers Snapshot(ExactSum& sum) { return {IntegersOf(sum).begin(), IntegersOf(sum).end()}; }

// The oracle works on a float's fields, with no floating-point arithmetic.
std::int64_t NearestSteps(float value, int fraction_bits) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto exponent = static_cast<int>(bits >> 23 & 0xff);
  std::int64_t steps = (bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0);
  const int shift = std::max(exponent, 1) - 150 + fraction_bits;
  if (shift >= 0) {
    steps <<= shift;
  } else {
    const std::int64_t unit = std::int64_t{1} << std::min(-shift, 30);
    const std::int64_t twice_rest = steps % unit * 2;
    steps /= unit;
    if (twice_rest > unit || (twice_rest == unit && steps % 2 == 1)) ++steps;
  }
  return bits >> 31 ? -steps : steps;
}

template <typename Property>
void CheckProperty(const Property& property) {
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSuccess = 300;
  rc::detail::TestListenerAdapter listener;
  const auto result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata(), params, listener);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << report.str();
}

// Both ends included, and at every RapidCheck size.
int Pick(int least, int most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

ExactSum::Options PickOptions() {
  return {.size = static_cast<std::size_t>(Pick(1, 70)),
          .max_terms = Pick(1, 9),
          .fraction_bits = Pick(0, 62)};
}

// Any magnitude from far below one step up to the limit. Short significands make ties common.
Floats PickValues(std::size_t count, float limit) {
  Floats values(count);
  for (float& value : values) {
    const int bits = Pick(1, 24);
    const auto significand = static_cast<float>(Pick(1 - (1 << bits), (1 << bits) - 1));
    value = std::ldexp(significand, std::ilogb(limit) - bits - Pick(0, 70));
  }
  return values;
}

class ExactSumKernelTest : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(EveryTarget, ExactSumKernelTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(ExactSumKernelTest, MatchesTheOracleHoweverTermsAreCutAndShared) {
  CheckProperty([] {
    const ExactSum::Options options = PickOptions();
    std::vector<ExactSum> ranks(Pick(1, 4), *ExactSum::Create(options));
    const auto any_rank = [&]() -> ExactSum& {
      return ranks[Pick(0, static_cast<int>(ranks.size()) - 1)];
    };
    Integers expected(options.size);
    for (int term = 0; term < options.max_terms; ++term) {
      const Floats values = PickValues(options.size, ranks[0].limit());
      const std::size_t cut = Pick(0, static_cast<int>(options.size));
      RC_ASSERT(any_rank().Add(std::span(values).subspan(cut), cut).ok());
      RC_ASSERT(any_rank().Add(std::span(values).first(cut)).ok());
      for (std::size_t i = 0; i < options.size; ++i) {
        expected[i] += NearestSteps(values[i], options.fraction_bits);
      }
    }

    Integers total(options.size);
    for (ExactSum& rank : ranks) {
      std::ranges::transform(total, IntegersOf(rank), total.begin(), std::plus());
    }
    RC_ASSERT(total == expected);
  });
}

TEST_P(ExactSumKernelTest, NamesTheFirstRefusedValueAndLeavesTheSumAlone) {
  CheckProperty([] {
    const ExactSum::Options options = PickOptions();
    ExactSum sum = *ExactSum::Create(options);
    RC_ASSERT(sum.Add(PickValues(options.size, sum.limit())).ok());
    const Integers before = Snapshot(sum);
    const int last = static_cast<int>(options.size) - 1;
    const int offset = Pick(0, last);
    const int first_bad = Pick(offset, last);
    Floats values = PickValues(options.size, sum.limit());
    for (const int index : {first_bad, Pick(first_bad, last)}) {
      values[index] = *rc::gen::element(kNan, -kNan, kInfinity, -kInfinity, sum.limit(),
                                        -sum.limit(), std::numeric_limits<float>::max());
    }

    const absl::Status status = sum.Add(std::span(values).subspan(offset), offset);

    RC_ASSERT(absl::IsOutOfRange(status));
    RC_ASSERT(status.ToString().find(absl::StrCat("element ", first_bad, " ")) !=
              std::string::npos);
    RC_ASSERT(Snapshot(sum) == before);
  });
}

TEST_P(ExactSumKernelTest, RoundsTiesToEven) {
  ASSERT_OK_AND_ASSIGN(ExactSum sum,
                       ExactSum::Create({.size = 9, .max_terms = 1, .fraction_bits = 1}));
  const float tiny = std::numeric_limits<float>::denorm_min();

  ASSERT_OK(sum.Add(Floats{0.25F, 0.75F, 1.25F, -0.25F, -0.75F, -1.25F, -0.0F, tiny, 0.26F}));

  EXPECT_THAT(Snapshot(sum), ElementsAre(0, 2, 2, 0, -2, -2, 0, 0, 1));
}

TEST_P(ExactSumKernelTest, HoldsMaxTermsOfTheLargestValueWithoutOverflow) {
  for (const int terms : {1, 2, 3, 16, 17, 1024}) {
    for (const float sign : {1.0F, -1.0F}) {
      ASSERT_OK_AND_ASSIGN(ExactSum sum, ExactSum::Create({.size = 19, .max_terms = terms}));
      Floats values(sum.size(), sign * std::nextafter(sum.limit(), 0.0F));
      const auto expected = static_cast<float>(static_cast<double>(values[0]) * terms);

      for (int term = 0; term < terms; ++term) ASSERT_OK(sum.Add(values));

      ASSERT_OK(sum.Read(values));
      EXPECT_THAT(values, Each(expected)) << terms << " terms";
    }
  }
}

TEST(ExactSumTest, TheLimitFollowsFromTheScaleAndTheNumberOfTerms) {
  EXPECT_EQ(ExactSum::Create({.max_terms = 16})->limit(), 0x1p27F);
  EXPECT_EQ(ExactSum::Create({.max_terms = 17})->limit(), 0x1p26F);
  EXPECT_EQ(ExactSum::Create({.max_terms = 1, .fraction_bits = 0})->limit(), 0x1p63F);
  EXPECT_EQ(ExactSum::Create({.max_terms = 1LL << 32, .fraction_bits = 62})->limit(), 0x1p-31F);
}

TEST(ExactSumTest, ShowsTheValueThatItRefuses) {
  ASSERT_OK_AND_ASSIGN(ExactSum sum, ExactSum::Create({.size = 2, .max_terms = 16}));

  EXPECT_THAT(sum.Add(Floats{0, -kInfinity}),
              StatusIs(StatusCode::kOutOfRange, HasSubstr("element 1 is -inf")));
  EXPECT_THAT(sum.Add(Floats{2e8F, 0}),
              StatusIs(StatusCode::kOutOfRange,
                       AllOf(HasSubstr("element 0 is 200000000"), HasSubstr("below 134217728"))));
}

TEST(ExactSumTest, ReadsTheNearestFloatWithOneRounding) {
  ASSERT_OK_AND_ASSIGN(ExactSum sum, ExactSum::Create({.size = 4, .max_terms = 1}));
  // By way of a double, the last of these would become a tie and round down.
  const std::int64_t tie = (1LL << 60) + (1LL << 36);
  std::ranges::copy(Integers{7, -3, tie, tie + 1}, IntegersOf(sum).begin());
  Floats values(3);

  ASSERT_OK(sum.Read(values, 1));

  EXPECT_THAT(values, ElementsAre(-0x3p-32F, 0x1p28F, 0x1.000002p28F));
}

TEST(ExactSumTest, RefusesMoreThanMaxTermsUntilItIsCleared) {
  ASSERT_OK_AND_ASSIGN(ExactSum sum,
                       ExactSum::Create({.size = 2, .max_terms = 2, .fraction_bits = 0}));
  ASSERT_OK(sum.Add(Floats{1, 2}));
  ASSERT_OK(sum.Add(Floats{1, 2}));

  EXPECT_THAT(sum.Add(Floats{1}), StatusIs(StatusCode::kFailedPrecondition, HasSubstr("Clear()")));

  sum.Clear();
  ASSERT_OK(sum.Add(Floats{5}));
  EXPECT_THAT(Snapshot(sum), ElementsAre(5, 0));
  EXPECT_EQ(sum.array().type, DataType::kInt64);
}

TEST(ExactSumTest, RefusesPiecesThatReachPastItsEnd) {
  ASSERT_OK_AND_ASSIGN(ExactSum sum, ExactSum::Create({.size = 3, .max_terms = 1}));
  Floats two(2);
  const auto does_not_fit = StatusIs(StatusCode::kInvalidArgument, HasSubstr("do not fit"));

  EXPECT_THAT(sum.Add(two, 2), does_not_fit);
  EXPECT_THAT(sum.Add(two, std::numeric_limits<std::size_t>::max()), does_not_fit);
  EXPECT_THAT(sum.Read(two, 2), does_not_fit);
  EXPECT_OK(sum.Add({}, 3));
  EXPECT_OK(ExactSum::Create({.max_terms = 1})->Add({}));
}

TEST(ExactSumTest, NamesAnOptionThatIsOutOfRange) {
  const auto names = [](const char* option) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(option));
  };
  EXPECT_THAT(ExactSum::Create({.size = SIZE_MAX, .max_terms = 1}).status(), names("size"));
  EXPECT_THAT(ExactSum::Create({.size = 1}).status(), names("max_terms"));
  EXPECT_THAT(ExactSum::Create({.max_terms = (1LL << 32) + 1}).status(), names("max_terms"));
  for (const int bits : {-1, 63}) {
    EXPECT_THAT(ExactSum::Create({.max_terms = 1, .fraction_bits = bits}).status(),
                names("fraction_bits"));
  }
}

}  // namespace
}  // namespace muster
