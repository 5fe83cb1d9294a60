#include "protocol/quorum/shares.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace muster {
namespace {

using testing::ElementsAre;
using Numbers = std::vector<std::int64_t>;

Numbers PartsOf(const Shares& shares, std::int64_t count) {
  Numbers parts;
  for (int position = 0; position < shares.active; ++position) {
    const Shares::Range range = shares.Of(position, count);
    parts.push_back(range.end - range.begin);
  }
  return parts;
}

TEST(SharesTest, AnyCostsCoverTheStepOnceAndTheLeadHasWork) {
  std::mt19937_64 random(1);  // NOLINT(*-msc*,*-seed): it must repeat.
  const Numbers kinds = {Shares::kProbed, Shares::kNoShare, 1, 100, 100, 250, Shares::kMostCost};
  for (int round = 0; round < 20'000; ++round) {
    Shares shares = {.active = 1 + static_cast<int>(random() % 7)};
    for (int i = 0; i < shares.active; ++i) shares.costs.push_back(kinds[random() % kinds.size()]);
    const auto count = static_cast<std::int64_t>(random() >> (round % 10 == 0 ? 1U : 59U));
    std::int64_t next = 0;
    for (int position = 0; position <= shares.active; ++position) {
      const Shares::Range range = shares.Of(position, count);
      ASSERT_EQ(range.begin, next);
      ASSERT_GE(range.end, range.begin);
      next = range.end;
    }
    ASSERT_EQ(next, count);
    ASSERT_EQ(PartsOf(shares, count)[shares.lead()] > 0, count > 0);
  }
}

TEST(SharesTest, TheLastMemberEndsAsSoonAsItCan) {
  EXPECT_THAT(PartsOf({4, {100, 100, 100, 300}}, 20), ElementsAre(6, 6, 6, 2));
  EXPECT_THAT(PartsOf({3, {1000, 100, 100}}, 6), ElementsAre(0, 3, 3));
  EXPECT_THAT(PartsOf({2, {100, 160}}, 2), ElementsAre(1, 1));
}

// Members whose paces are given in milliseconds for a micro-batch.
class BalancerTest : public testing::Test {
 protected:
  static constexpr int kCount = 12;

  BalancerTest() {
    for (int i = 0; i < std::ssize(members_); ++i) members_[i].Enter(now_, 3, i, {});
  }

  Numbers Train(int steps, const Numbers& paces) {
    for (int step = 0; step < steps; ++step) {
      const Numbers parts = PartsOf(members_[0].shares(), kCount);
      absl::Duration longest;
      for (std::size_t i = 0; i < members_.size(); ++i) {
        EXPECT_EQ(PartsOf(members_[i].shares(), kCount), parts);
        members_[i].NoteWork(parts[i], absl::Milliseconds(parts[i] * paces[i]));
        longest = std::max(longest, absl::Milliseconds(parts[i] * paces[i]));
      }
      now_ += longest;
      Vote();
    }
    return PartsOf(members_[0].shares(), kCount);
  }

 private:
  void Vote() {
    Numbers survey = members_[0].Survey();
    bool wanted = false;
    for (const ShareBalancer& member : members_) {
      wanted |= member.WantsSurvey(now_);
      std::ranges::transform(survey, member.Survey(), survey.begin(), std::ranges::max);
    }
    for (ShareBalancer& member : members_) member.HeardVotes(now_, wanted, survey);
  }

  absl::Time now_;
  std::vector<ShareBalancer> members_ = std::vector<ShareBalancer>(3);
};

TEST_F(BalancerTest, NoiseAndShortSlowSpellsChangeNothing) {
  for (int round = 0; round < 30; ++round) {
    EXPECT_THAT(Train(3, {100, 140, 900}), ElementsAre(4, 4, 4));
    EXPECT_THAT(Train(1, {100, 140, 100}), ElementsAre(4, 4, 4));
  }
}

TEST_F(BalancerTest, ASlowMemberGetsFewerAndGetsThemBack) {
  EXPECT_THAT(Train(8, {100, 100, 250}), ElementsAre(5, 5, 2));
  EXPECT_THAT(Train(16, {100, 100, 100}), ElementsAre(4, 4, 4));
}

TEST_F(BalancerTest, AMemberWithNoneIsTriedNowAndThen) {
  Train(8, {2000, 100, 100});
  int tries = 0;
  for (int step = 0; step < 500; ++step) tries += static_cast<int>(Train(1, {2000, 100, 100})[0]);
  EXPECT_GE(tries, 1);
  EXPECT_LE(tries * 2000, 500 * 600 / 20);
  EXPECT_THAT(Train(100, {100, 100, 100}), ElementsAre(4, 4, 4));
}

}  // namespace
}  // namespace muster
