// Keeps the targets working in a build without libFuzzer. tests/fuzz/run does the real search.
#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "fuzz/target.h"

namespace muster::fuzz {
namespace {

class FuzzTargetTest : public testing::TestWithParam<Target> {};

INSTANTIATE_TEST_SUITE_P(, FuzzTargetTest, testing::ValuesIn(Targets().begin(), Targets().end()),
                         [](const auto& each) { return std::string(each.param.name); });

TEST_P(FuzzTargetTest, AcceptsItsSeedsAndSurvivesTheirMutations) {
  constexpr std::size_t kMutants = 400;
  SilenceLogs();
  const std::vector<Input> seeds = GetParam().seeds();
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    ASSERT_TRUE(GetParam().run(Split(Join(seeds[i])))) << "seed " << i;
  }

  std::mt19937 random(1);
  std::size_t refused = 0;
  for (std::size_t i = 0; i < kMutants; ++i) {
    Input input = seeds[i % seeds.size()];
    for (std::size_t changes = 1 + random() % 3; changes > 0; --changes) Mutate(input, random);
    if (!GetParam().run(input)) ++refused;
  }

  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kMutants);
}

}  // namespace
}  // namespace muster::fuzz
