#include "protocol/quorum/scenario.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>
#include <gtest/gtest.h>

namespace muster::test {
namespace {

std::vector<std::string> ScenarioNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("scenarios")) {
    names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

class QuorumScenarioTest : public testing::TestWithParam<std::string> {};

// After a command come the decisions that it must cause, indented. One that ends in "..." gives
// only the start of its line.
TEST_P(QuorumScenarioTest, MakesTheRecordedDecisions) {
  const std::string path = "scenarios/" + GetParam() + ".txt";
  std::ifstream file(path);
  Scenario scenario;
  std::vector<std::string> unmatched;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    SCOPED_TRACE(path + ":" + std::to_string(++number));
    if (line.empty() || line.starts_with('#')) continue;
    if (!line.starts_with("  ")) {
      ASSERT_EQ(unmatched, std::vector<std::string>()) << "these were decided before this line";
      unmatched = absl::StrSplit(scenario.Run(line), '\n', absl::SkipEmpty());
      continue;
    }
    ASSERT_FALSE(unmatched.empty()) << "this was not decided";
    std::string actual = "  " + unmatched.front();
    if (line.ends_with("...")) actual = actual.substr(0, line.size() - 3) + "...";
    ASSERT_EQ(actual, line);
    unmatched.erase(unmatched.begin());
  }
  EXPECT_GT(number, 0);
  EXPECT_EQ(unmatched, std::vector<std::string>());
}

INSTANTIATE_TEST_SUITE_P(All, QuorumScenarioTest, testing::ValuesIn(ScenarioNames()),
                         [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace muster::test
