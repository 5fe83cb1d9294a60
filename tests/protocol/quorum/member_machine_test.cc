#include "protocol/quorum/member_machine.h"

#include <memory>
#include <optional>
#include <variant>

#include "support/status.h"

namespace muster {
namespace {

using Directive = MemberMachine::Directive;
using Outcome = MemberMachine::Outcome;
using test::StatusIs;
using testing::HasSubstr;

constexpr std::uint64_t kOrigin = 77;
constexpr std::int64_t kSteps = 2;
constexpr Version kFresh = {.origin = 5};
constexpr Version kFirst = {QuorumId{1}, 1, kOrigin};

// Rank 0 of two, about to run step 0 in quorum 1.
class MemberMachineTest : public testing::Test {
 protected:
  void Start(absl::Duration lease = absl::InfiniteDuration()) {
    machine_.Connected(now_);
    machine_.Receive(now_, RegisterResponse{1, absl::Hours(1), lease});
    machine_.Receive(now_, HeartbeatAck{now_});
    ASSERT_EQ(Advance(), Directive::kWait);
    Announce(LastJoin()->number, QuorumId{1}, kFresh);
    ASSERT_EQ(Advance(), Directive::kEnter);
    machine_.Entered();
    ASSERT_EQ(Advance(), Directive::kStep);
  }

  Directive Advance() { return machine_.Advance(now_, kSteps); }

  void Announce(std::uint64_t join_number, QuorumId id, const Version& base) {
    const Quorum quorum = {{id, kOrigin, base}, {{ReplicaId{0}}, {ReplicaId{1}}}};
    machine_.Receive(now_, Announcement{join_number, std::make_shared<Quorum>(quorum)});
  }

  std::optional<Join> LastJoin() {
    std::optional<Join> last;
    for (const MemberMessage& message : machine_.TakeOutbox().send) {
      if (const Join* join = std::get_if<Join>(&message)) last = *join;
    }
    return last;
  }

  Join MissTheOutcome() {
    EXPECT_TRUE(machine_.Prepare(now_, /*skip=*/false));
    machine_.Fail(now_, {Fault::Kind::kLinkClosed, ReplicaId{1}});
    EXPECT_EQ(machine_.outcome(), Outcome::kPending);
    return LastJoin().value();
  }

  absl::Time now_ = absl::UnixEpoch();
  MemberMachine machine_{now_, {.incarnation = Incarnation{5}, .quorum_timeout = absl::Minutes(1)}};
};

TEST_F(MemberMachineTest, AHealthyStepNeedsNoCoordinator) {
  Start();
  machine_.Disconnected(absl::UnavailableError("down"));
  now_ += absl::Hours(100);

  ASSERT_TRUE(machine_.Prepare(now_, /*skip=*/false));
  machine_.HeardAllVotes(now_, {});

  EXPECT_EQ(machine_.outcome(), Outcome::kApply);
  EXPECT_EQ(Advance(), Directive::kStep);
}

TEST_F(MemberMachineTest, AWantedChangeRidesOnTheVoteAndEndsTheQuorumAfterIt) {
  Start();
  machine_.Receive(now_, ChangeWanted{QuorumId{1}});
  EXPECT_EQ(Advance(), Directive::kStep);

  const MemberMachine::Vote vote = machine_.Prepare(now_, /*skip=*/false).value();
  EXPECT_TRUE(vote.change);
  machine_.HeardAllVotes(now_, vote);

  EXPECT_EQ(Advance(), Directive::kWait);
  EXPECT_EQ(LastJoin()->version, kFirst);
}

TEST_F(MemberMachineTest, CommitsAMissedStepIfItIsTheNextBase) {
  Start();
  Announce(MissTheOutcome().number, QuorumId{2}, kFirst);
  EXPECT_EQ(machine_.outcome(), Outcome::kApply);
  EXPECT_EQ(machine_.version(), kFirst);
}

TEST_F(MemberMachineTest, LearnsFromTheNextBaseThatAMissedStepWasSkipped) {
  Start();
  Announce(MissTheOutcome().number, QuorumId{2}, {QuorumId{1}, 1, kOrigin, /*skipped=*/true});
  EXPECT_EQ(machine_.outcome(), Outcome::kSkip);
}

TEST_F(MemberMachineTest, RedoesAMissedStepIfTheNextBaseIsTheOldOne) {
  Start();
  Announce(MissTheOutcome().number, QuorumId{2}, kFresh);
  EXPECT_EQ(machine_.outcome(), Outcome::kRedo);
  EXPECT_EQ(machine_.version(), kFresh);
}

TEST_F(MemberMachineTest, IgnoresTheAnswerToAJoinThatItHasRenounced) {
  Start();
  const Join renounced = MissTheOutcome();
  machine_.Disconnected(absl::UnavailableError("reset"));
  machine_.Connected(now_);
  EXPECT_GT(LastJoin()->number, renounced.number);

  Announce(renounced.number, QuorumId{2}, kFirst);

  EXPECT_EQ(machine_.outcome(), Outcome::kPending);
}

TEST_F(MemberMachineTest, AFinishOnOtherWeightsIsNoNormalEnd) {
  Start();
  MissTheOutcome();
  machine_.Receive(now_, Finish{{QuorumId{2}, kSteps, kOrigin}});
  EXPECT_EQ(machine_.outcome(), Outcome::kRedo);
  EXPECT_TRUE(IsJobFinishedError(machine_.end_status()));
}

TEST_F(MemberMachineTest, StopsCommittingWhenItsLeaseRunsOut) {
  Start(absl::Seconds(10));
  now_ += absl::Seconds(10);
  EXPECT_FALSE(machine_.Prepare(now_, /*skip=*/false));
  EXPECT_EQ(Advance(), Directive::kWait);
}

TEST_F(MemberMachineTest, AWaitForAQuorumEndsAndSaysWhyItLasted) {
  Start();
  MissTheOutcome();
  machine_.Receive(now_, WaitNotice{"waiting for rank 1"});
  machine_.Tick(now_ + absl::Minutes(1));
  EXPECT_THAT(machine_.end_status(),
              StatusIs(absl::StatusCode::kDeadlineExceeded, HasSubstr("waiting for rank 1")));
  EXPECT_EQ(machine_.outcome(), Outcome::kRedo);
}

TEST_F(MemberMachineTest, DialsAgainWhenTheCoordinatorGoesQuiet) {
  Start();
  machine_.Tick(now_ + absl::Hours(1));
  EXPECT_TRUE(machine_.TakeOutbox().reconnect);
  EXPECT_EQ(Advance(), Directive::kStep);
}

}  // namespace
}  // namespace muster
