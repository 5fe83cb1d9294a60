// A restarted node at a barrier that has passed before.

#include <cstddef>
#include <cstdint>
#include <string>

#include "protocol/store/harness.h"
#include "support/status.h"

namespace muster::coordination {
namespace {

using absl::StatusCode;

constexpr absl::Duration kTimeout = absl::Seconds(10);

Caller Node(int id, int restarts = 0) { return Harness::Node(id, restarts); }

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

class RestartedNodeTest : public testing::Test {
 protected:
  RestartedNodeTest() {
    job_.ConnectAll();
    Pass("a");
  }

  void Pass(const std::string& name, std::int64_t counter = 0) {
    for (const int id : {0, 1, 2}) job_.Call(Node(id), Round(name, counter));
  }

  CallId RestartAt(const std::string& name, int id = 1) {
    job_.Connect(Node(id, 1));
    return job_.Call(Node(id, 1), Round(name));
  }

  Harness job_{{.nodes = 3, .recoverable = true}};
};

TEST_F(RestartedNodeTest, IsRefusedANameThatHasHadTwoRounds) {
  Pass("a", 1);
  job_.Call(Node(0), Round("other"));
  job_.Call(Node(2), Shutdown{});
  EXPECT_THAT(job_[RestartAt("a")], IsRefused());
}

TEST_F(RestartedNodeTest, IsRefusedIfItsPredecessorDiedInTheSecondRound) {
  job_.Call(Node(1), Round("a", 1));
  EXPECT_THAT(job_[RestartAt("a")], IsRefused());
}

TEST_F(RestartedNodeTest, IsHeldAndThenRefusedIfTheOthersComeAgain) {
  Pass("b");
  const CallId call = RestartAt("a");
  job_.Call(Node(0), Set{{{"k", Text("v")}}});
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Node(0), Round("a", 1));
  EXPECT_THAT(job_[call], IsRefused());
}

TEST_F(RestartedNodeTest, IsHeldNoLongerThanItsTimeoutOrItsLife) {
  const CallId call = RestartAt("a");
  job_.Wait(kTimeout);
  EXPECT_THAT(job_[call], IsRefused(StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(job_.machine().Abandon(job_.Call(Node(1, 1), Round("a"))));
  job_.Call(Node(1, 1), Round("a"));
  job_.Lose(Node(1, 1));
  EXPECT_EQ(job_.machine().summary().pending_calls, 0U);
}

TEST_F(RestartedNodeTest, PassesOnceAnotherBarrierWaitsForItAndThenCountsOn) {
  const CallId call = RestartAt("a");
  job_.Call(Node(0), Barrier{"without it", 0, kTimeout, {0, 2}, true});
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Node(2), Round("b"));
  EXPECT_THAT(job_[call], Passes());
  job_.Call(Node(1, 1), Round("a", 1));
  job_.Call(Node(2), Round("a", 1));
  EXPECT_THAT(job_.Ask(Node(0), Round("a", 1)), Passes());
}

TEST_F(RestartedNodeTest, PassesOnceAnotherNodeHasShutDownButNotWhenOneFails) {
  const CallId call = RestartAt("a");
  job_.Lose(Node(0));
  EXPECT_TRUE(job_.waiting(call));
  job_.Call(Node(2), Shutdown{});
  EXPECT_THAT(job_[call], Passes());
}

TEST_F(RestartedNodeTest, PassesOnceAllOthersAreBlockedButNotForAThreadThatAlwaysIs) {
  job_.Call(Node(0), Get{{"stop"}});
  Pass("b");
  const CallId first = RestartAt("b");
  const CallId second = RestartAt("b", 2);
  EXPECT_TRUE(job_.waiting(first));
  job_.Call(Node(0), Get{{"result"}});
  EXPECT_THAT(job_[first], Passes());
  EXPECT_THAT(job_[second], Passes());
}

TEST_F(RestartedNodeTest, PassesOnItsWayToTheStepLoopButNotWithinIt) {
  const CallId call = RestartAt("a");
  job_.NotePhase(0, {.begun = 1});
  EXPECT_THAT(job_[call], Passes());

  job_.Connect(Node(2, 1));
  job_.NotePhase(2, {.begun = 1});
  EXPECT_TRUE(job_.waiting(job_.Call(Node(2, 1), Round("a"))));
}

TEST_F(RestartedNodeTest, PassesABarrierBetweenStagesOnceTheNextHasBegun) {
  job_.NotePhase(0, {1, 1});
  Pass("b");
  job_.Connect(Node(1, 1));
  job_.NotePhase(1, {1, 1});
  const CallId call = job_.Call(Node(1, 1), Round("b"));
  EXPECT_TRUE(job_.waiting(call));
  job_.NotePhase(0, {.begun = 2});
  EXPECT_THAT(job_[call], Passes());
}

TEST_F(RestartedNodeTest, PassesABarrierOfTheSetUpHoweverManyHaveFollowed) {
  job_.NotePhase(0, {.begun = 1});
  for (std::size_t i = 0; i <= Barriers::kMaxCount; ++i) Pass(std::to_string(i));
  EXPECT_THAT(job_[RestartAt("a")], Passes());
}

TEST_F(RestartedNodeTest, CatchesUpThroughRoundsThatFailedWithoutIt) {
  job_.Lose(Node(1));
  job_.Call(Node(0), Round("b"));
  job_.Wait(kTimeout);
  for (const int id : {0, 2}) job_.Call(Node(id), Round("b", 1));
  EXPECT_EQ(job_[RestartAt("b")].status.code(), StatusCode::kDeadlineExceeded);
  EXPECT_THAT(job_.Ask(Node(1, 1), Round("b", 1)), Passes());
}

}  // namespace
}  // namespace muster::coordination
