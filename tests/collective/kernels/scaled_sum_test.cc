#include "collective/kernels/scaled_sum.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace muster {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Term {
  std::size_t tensor;
  std::vector<float> values;
  std::size_t rank = 0;
};

// Does for `ranks` sums what a job's two allreduces would.
std::vector<float> Mean(const std::vector<std::size_t>& sizes, const std::vector<Term>& terms,
                        std::size_t ranks = 1, double divisor = 1) {
  std::vector<ScaledSum> sums;
  sums.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) sums.push_back(*ScaledSum::Create(sizes, 64));
  for (const Term& term : terms) EXPECT_TRUE(sums[term.rank].Add(term.tensor, term.values).ok());

  std::vector<std::uint8_t> scales(sums[0].scales()->size());
  for (const ScaledSum& sum : sums) {
    std::ranges::transform(scales, *sum.scales(), scales.begin(), std::ranges::max);
  }
  for (ScaledSum& sum : sums) {
    *sum.scales() = scales;
    sum.Align();
  }
  ScaledSum::Sums& total = *sums[0].sums();
  for (std::size_t rank = 1; rank < ranks; ++rank) {
    std::ranges::transform(total, *sums[rank].sums(), total.begin(), std::plus<>());
  }
  std::size_t size = 0;
  for (const std::size_t each : sizes) size += each;
  std::vector<float> mean(size);
  EXPECT_TRUE(sums[0].Read(mean, divisor).ok());
  return mean;
}

TEST(ScaledSumTest, HasTheSameBitsWhoeverAddsWhatAndIsAsGoodAsFloats) {
  const std::vector<std::size_t> sizes = {37, 0, 5, 100};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<Term> terms;
    std::vector<double> expected(142);
    std::vector<double> magnitude(expected.size());
    for (int count = 0; count < 30; ++count) {
      Term& term = terms.emplace_back(Term{random() % sizes.size(), {}});
      const std::size_t offset = std::vector<std::size_t>{0, 37, 37, 42}[term.tensor];
      const int exponent = static_cast<int>(random() % (1 + seed % 100)) - 40;
      for (std::size_t i = 0; i < sizes[term.tensor]; ++i) {
        term.values.push_back(std::ldexp(std::normal_distribution<float>()(random), exponent));
        expected[offset + i] += term.values.back();
        magnitude[offset + i] += std::abs(term.values.back());
      }
    }
    const std::vector<float> alone = Mean(sizes, terms);
    for (std::size_t i = 0; i < alone.size(); ++i) {
      ASSERT_NEAR(alone[i], expected[i], 1e-7 * magnitude[i]) << "seed " << seed;
    }
    std::ranges::shuffle(terms, random);
    for (Term& term : terms) term.rank = random() % 4;
    ASSERT_EQ(Mean(sizes, terms, 4), alone) << "seed " << seed;
  }
}

TEST(ScaledSumTest, KeepsSmallValuesBesideLargeOnesInOneTensor) {
  const Term term = {0, {1e30F, 1e8F, -1e-11F, 0}};
  EXPECT_THAT(Mean({4}, {term, term}, 1, 2),
              ElementsAre(FloatEq(1e30F), FloatEq(1e8F), FloatEq(-1e-11F), 0));
}

TEST(ScaledSumTest, TakesTheLargestAndTheSmallestFloats) {
  const float largest = std::numeric_limits<float>::max();
  const float smallest = std::numeric_limits<float>::denorm_min();
  std::vector<Term> terms(64, {0, {largest}});
  terms.resize(128, {1, {smallest}});
  EXPECT_THAT(Mean({1, 1}, terms, 1, 64), ElementsAre(largest, smallest));
}

TEST(ScaledSumTest, AValueThatIsNotFiniteSpoilsOnlyItsOwnElement) {
  const std::vector<Term> terms = {{0, {kInfinity, -kInfinity, kInfinity, std::nanf(""), 1}, 0},
                                   {0, {kInfinity, 1, -kInfinity, 1, 2}, 1}};
  EXPECT_THAT(Mean({5}, terms, 2), ElementsAre(kInfinity, -kInfinity, IsNan(), IsNan(), 3));
}

TEST(ScaledSumTest, RefusesArraysOfOtherSizes) {
  ScaledSum sum = *ScaledSum::Create({2}, 1);
  std::vector<float> three(3);
  EXPECT_EQ(sum.Add(0, three).code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(sum.Add(1, {}).code(), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(sum.Read(three, 1).code(), absl::StatusCode::kInvalidArgument);
  EXPECT_FALSE(ScaledSum::Create({2}, ScaledSum::kMaxTerms + 1).ok());
}

}  // namespace
}  // namespace muster
