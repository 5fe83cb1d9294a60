#include "coordinator/compat/torchft/manager_machine.h"

#include <gmock/gmock.h>

#include "support/status.h"

namespace muster::torchft {
namespace {

using test::StatusIs;
using testing::ElementsAre;
using testing::HasSubstr;

class ManagerMachineTest : public testing::Test {
 protected:
  ManagerMachine::CallId Arrive(RankRequest request) {
    EXPECT_OK(machine_.Arrive(++calls_, std::move(request), absl::UnixEpoch()));
    return calls_;
  }

  ManagerMachine::CallId Cast(const Vote& vote) {
    EXPECT_OK(machine_.Cast(++calls_, vote));
    return calls_;
  }

  // As the Lighthouse would, with one other replica.
  ManagerMachine::Answers AnswerBeside(std::int64_t other_step) {
    const ManagerMachine::Question question = machine_.question().value();
    return machine_.Answer(
        question.number, Quorum{7, {question.member, {.replica_id = "other", .step = other_step}}});
  }

  ManagerMachine machine_{{.replica_id = "own", .world_size = 2}};
  ManagerMachine::CallId calls_ = 0;
};

TEST_F(ManagerMachineTest, AsksOnceEveryRankHasComeAndAnswersEachForItself) {
  Arrive({.group_rank = 0, .checkpoint_metadata = "old", .shrink_only = true});
  Arrive({.group_rank = 0, .checkpoint_metadata = "new", .commit_failures = 2});
  EXPECT_EQ(machine_.MissingFromQuorum(), "waiting for rank 1 of replica \"own\"");
  ASSERT_FALSE(machine_.question());
  Arrive({.group_rank = 1});
  EXPECT_TRUE(machine_.question()->member.shrink_only);
  EXPECT_EQ(machine_.question()->member.commit_failures, 2);
  EXPECT_EQ(machine_.CheckpointMetadata(0).value(), "new");

  const ManagerMachine::Answers answers = AnswerBeside(0);
  ASSERT_EQ(answers.size(), 3);
  EXPECT_TRUE(answers[0].second->heal);
  EXPECT_FALSE(answers[2].second->heal);
  EXPECT_FALSE(machine_.question());
}

TEST_F(ManagerMachineTest, EachRankGetsTheLatestHandleOfItsOwnNumberInEveryReplica) {
  Arrive({.group_rank = 1, .reconfigure_handle = "stale"});
  Arrive({.group_rank = 0, .reconfigure_handle = "own0"});
  Arrive({.group_rank = 1, .reconfigure_handle = "own1"});
  Arrive({.group_rank = 1'000'000'000'000, .reconfigure_handle = "outside"});
  const ManagerMachine::Question question = machine_.question().value();
  EXPECT_THAT(question.member.reconfigure_handles, ElementsAre("own0", "own1"));

  const QuorumMember other = {.replica_id = "a", .reconfigure_handles = {"a0"}};
  const auto answers = machine_.Answer(question.number, Quorum{7, {question.member, other}});
  ASSERT_EQ(answers.size(), 4);
  EXPECT_THAT(answers[1].second->reconfigure_handles, ElementsAre("a0", "own0"));
  EXPECT_THAT(answers[2].second->reconfigure_handles, ElementsAre("", "own1"));
  EXPECT_THAT(answers[3].second->reconfigure_handles, ElementsAre("", ""));
}

TEST_F(ManagerMachineTest, ARankThatGivesUpWithdrawsTheQuestionAndItsLateAnswerIsDropped) {
  const auto first = Arrive({0, 5});
  Arrive({1, 5});
  const std::uint64_t withdrawn = machine_.question()->number;
  machine_.Abandon(first);
  EXPECT_FALSE(machine_.question());

  Arrive({0, 5});
  EXPECT_TRUE(machine_.Answer(withdrawn, Quorum{}).empty());
  EXPECT_EQ(AnswerBeside(5).size(), 2);
}

TEST_F(ManagerMachineTest, EachRankWaitsItsOwnTimeAndLearnsWhyTheLighthouseDidNotAnswer) {
  ASSERT_OK(machine_.Arrive(1, {0}, absl::FromUnixSeconds(1)));
  ASSERT_OK(machine_.Arrive(2, {1}, absl::FromUnixSeconds(2)));
  EXPECT_EQ(machine_.question()->deadline, absl::FromUnixSeconds(1));
  const auto answers =
      machine_.Answer(machine_.question()->number, ReadTimeout(TimeoutExpired("too few")));
  EXPECT_THAT(answers, ElementsAre(testing::Pair(
                           1, StatusIs(absl::StatusCode::kCancelled, "Timeout expired: too few"))));
  EXPECT_EQ(machine_.MissingFromQuorum(), "too few");
}

TEST_F(ManagerMachineTest, RanksAtDifferentStepsAreHealedOrTold) {
  Arrive({1, 3});
  Arrive({0, 10});
  for (const auto& [call, result] : AnswerBeside(10)) EXPECT_TRUE(result->heal);

  Arrive({1, 3});
  Arrive({0, 10});
  for (const auto& [call, result] : AnswerBeside(3)) {
    EXPECT_THAT(result, StatusIs(absl::StatusCode::kFailedPrecondition,
                                 HasSubstr("rank 1 is at step 3 and rank 0 at step 10")));
  }
}

TEST_F(ManagerMachineTest, AVoteThatWasGivenUpCountsTowardNoRound) {
  machine_.Abandon(Cast({false, 0, 5}));
  const auto first = Cast({true, 1, 5});
  ASSERT_FALSE(machine_.TakeTally());
  const auto second = Cast({true, 0, 5});
  const ManagerMachine::Tally tally = machine_.TakeTally().value();
  EXPECT_TRUE(tally.commit);
  EXPECT_THAT(tally.calls, ElementsAre(first, second));
}

TEST_F(ManagerMachineTest, OneNoOrAnotherStepFailsTheVote) {
  for (const Vote& vote : {Vote{false, 0, 5}, Vote{true, 0, 5}, Vote{true, 1, 5}}) Cast(vote);
  EXPECT_FALSE(machine_.TakeTally()->commit);

  for (const Vote& vote : {Vote{true, 0, 5}, Vote{true, 1, 6}}) Cast(vote);
  const ManagerMachine::Tally tally = machine_.TakeTally().value();
  EXPECT_FALSE(tally.commit);
  EXPECT_EQ(tally.disagreement, "rank 0 is at step 5 and rank 1 at step 6");
}

TEST_F(ManagerMachineTest, NonsenseRanksAreBounded) {
  EXPECT_THAT(machine_.Cast(1, {true, -1}),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("-1")));
  absl::Status status;
  for (int rank = 0; rank < 1000 && status.ok(); ++rank) {
    status = machine_.Arrive(rank, {rank}, {});
    machine_.Abandon(rank);
  }
  EXPECT_THAT(status, StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("the 2 of")));
}

}  // namespace
}  // namespace muster::torchft
