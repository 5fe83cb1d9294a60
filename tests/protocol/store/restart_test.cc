// A restarted rank at a barrier that has passed before.

#include <cstddef>
#include <cstdint>
#include <string>

#include "protocol/store/harness.h"
#include "support/status.h"

namespace muster::store {
namespace {

using absl::StatusCode;

constexpr absl::Duration kTimeout = absl::Seconds(10);

Caller Rank(int id, int restarts = 0) { return Harness::Rank(id, restarts); }

Barrier Round(const std::string& name, std::int64_t counter = 0) {
  return {name, counter, kTimeout, {}, /*replay=*/true};
}

auto Passes() { return testing::Field(&Reply::status, absl::OkStatus()); }

// It must not use up a round, or a second try would be let through.
auto IsRefused(StatusCode code = StatusCode::kFailedPrecondition) {
  return testing::AllOf(
      testing::Field(&Reply::status, test::StatusIs(code, testing::HasSubstr("round's number"))),
      testing::Field(&Reply::number, -1));
}

class RestartedRankTest : public testing::Test {
 protected:
  RestartedRankTest() {
    job_.ConnectAll();
    Pass("a");
  }

  void Pass(const std::string& name, std::int64_t counter = 0) {
    for (const int id : {0, 1, 2}) job_.Call(Rank(id), Round(name, counter));
  }

  CallId RestartAt(const std::string& name, int id = 1) {
    job_.Connect(Rank(id, 1));
    return job_.Call(Rank(id, 1), Round(name));
  }

  Harness job_{{.ranks = 3, .recoverable = true}};
};

TEST_F(RestartedRankTest, IsRefusedANameThatHasHadTwoRounds) {
  Pass("a", 1);
  job_.Call(Rank(0), Round("other"));
  job_.Call(Rank(2), Shutdown{});
  EXPECT_THAT(job_[RestartAt("a")], IsRefused());
}

TEST_F(RestartedRankTest, IsRefusedIfItsPredecessorDiedInTheSecondRound) {
  job_.Call(Rank(1), Round("a", 1));
  EXPECT_THAT(job_[RestartAt("a")], IsRefused());
}

TEST_F(RestartedRankTest, IsHeldAndThenRefusedIfTheOthersComeAgain) {
  Pass("b");
  const CallId call = RestartAt("a");
  job_.Call(Rank(0), Set{{{"k", Text("v")}}});
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Rank(0), Round("a", 1));
  EXPECT_THAT(job_[call], IsRefused());
}

TEST_F(RestartedRankTest, IsHeldNoLongerThanItsTimeoutOrItsLife) {
  const CallId call = RestartAt("a");
  job_.Wait(kTimeout);
  EXPECT_THAT(job_[call], IsRefused(StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(job_.machine().Abandon(job_.Call(Rank(1, 1), Round("a"))));
  job_.Call(Rank(1, 1), Round("a"));
  job_.Lose(Rank(1, 1));
  EXPECT_EQ(job_.machine().summary().pending_calls, 0U);
}

TEST_F(RestartedRankTest, PassesOnceAnotherBarrierWaitsForItAndThenCountsOn) {
  const CallId call = RestartAt("a");
  job_.Call(Rank(0), Barrier{"without it", 0, kTimeout, {0, 2}, true});
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Rank(2), Round("b"));
  EXPECT_THAT(job_[call], Passes());
  job_.Call(Rank(1, 1), Round("a", 1));
  job_.Call(Rank(2), Round("a", 1));
  EXPECT_THAT(job_.Ask(Rank(0), Round("a", 1)), Passes());
}

TEST_F(RestartedRankTest, PassesOnceAnotherRankHasShutDownButNotWhenOneFails) {
  const CallId call = RestartAt("a");
  job_.Lose(Rank(0));
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Rank(2), Shutdown{});
  EXPECT_THAT(job_[call], Passes());
}

TEST_F(RestartedRankTest, PassesOnceAllOthersAreBlockedButNotForAThreadThatAlwaysIs) {
  job_.Call(Rank(0), Get{{"stop"}});
  Pass("b");
  const CallId first = RestartAt("b");
  const CallId second = RestartAt("b", 2);
  EXPECT_TRUE(job_.waiting(first));
  job_.Call(Rank(0), Get{{"result"}});
  EXPECT_THAT(job_[first], Passes());
  EXPECT_THAT(job_[second], Passes());
}

TEST_F(RestartedRankTest, PassesOnItsWayToTheStepLoopButNotWithinIt) {
  const CallId call = RestartAt("a");
  job_.NotePhase(0, {.begun = 1});
  EXPECT_THAT(job_[call], Passes());

  job_.Connect(Rank(2, 1));
  job_.NotePhase(2, {.begun = 1});
  EXPECT_TRUE(job_.waiting(job_.Call(Rank(2, 1), Round("a"))));
}

TEST_F(RestartedRankTest, PassesABarrierBetweenStagesOnceTheNextHasBegun) {
  job_.NotePhase(0, {1, 1});
  Pass("b");
  job_.Connect(Rank(1, 1));
  job_.NotePhase(1, {1, 1});
  const CallId call = job_.Call(Rank(1, 1), Round("b"));
  EXPECT_TRUE(job_.waiting(call));
  job_.NotePhase(0, {.begun = 2});
  EXPECT_THAT(job_[call], Passes());
}

TEST_F(RestartedRankTest, PassesABarrierOfTheSetUpHoweverManyHaveFollowed) {
  job_.NotePhase(0, {.begun = 1});
  for (std::size_t i = 0; i <= Barriers::kMaxCount; ++i) Pass(std::to_string(i));
  EXPECT_THAT(job_[RestartAt("a")], Passes());
}

TEST_F(RestartedRankTest, CatchesUpThroughRoundsThatFailedWithoutIt) {
  job_.Lose(Rank(1));
  job_.Call(Rank(0), Round("b"));
  job_.Wait(kTimeout);
  for (const int id : {0, 2}) job_.Call(Rank(id), Round("b", 1));
  EXPECT_EQ(job_[RestartAt("b")].status.code(), StatusCode::kDeadlineExceeded);
  EXPECT_THAT(job_.Ask(Rank(1, 1), Round("b", 1)), Passes());
}

}  // namespace
}  // namespace muster::store
