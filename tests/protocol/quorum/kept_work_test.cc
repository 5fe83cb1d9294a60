#include "protocol/quorum/kept_work.h"

#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace muster {
namespace {

using testing::ElementsAre;

TEST(KeptWorkTest, OnlyWhatIsMissingIsSharedOut) {
  const std::vector<WorkReport> reports = {{6, {0, 1}}, {6, {4, 5}}, {}};
  EXPECT_EQ(KeptWork(reports, 0).missing(), 2);
  EXPECT_THAT(KeptWork(reports, 1).ShareWith({0, 1}), ElementsAre(4, 5, 2));
  EXPECT_THAT(KeptWork(reports, 2).ShareWith({1, 2}), ElementsAre(3));
}

TEST(KeptWorkTest, WorkThatOverlapsAnEarlierMembersDoesNotCount) {
  const std::vector<WorkReport> reports = {{4, {0, 1}}, {4, {1, 2}}};
  EXPECT_TRUE(KeptWork(reports, 0).counts_own());
  EXPECT_FALSE(KeptWork(reports, 1).counts_own());
  EXPECT_THAT(KeptWork(reports, 1).ShareWith({0, 2}), ElementsAre(2, 3));
}

TEST(KeptWorkTest, NothingIsKeptAfterAVetoOrFromReportsThatDoNotFit) {
  const std::vector<std::vector<WorkReport>> cases = {
      {{4, {0}}, {.vetoed = true}},     {{4, {0}}, {5, {1}}}, {{4, {4}}}, {{4, {-1}}}, {{-4, {0}}},
      {{kMaxKeptMicroBatches + 1, {0}}}};
  for (const std::vector<WorkReport>& reports : cases) {
    EXPECT_EQ(KeptWork(reports, 0).total(), 0);
    EXPECT_FALSE(KeptWork(reports, 0).counts_own());
  }
}

}  // namespace
}  // namespace muster
