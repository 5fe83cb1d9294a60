// The supervisors of a replica's nodes, with the coordinator's real plan between them.

#include <array>
#include <csignal>
#include <memory>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "fake_job.h"
#include "protocol/agents/replica_plan.h"

namespace muster::launch {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Actions = std::vector<std::string>;

constexpr absl::Duration kHeartbeatTimeout = QuorumOptions().heartbeat_timeout;
constexpr absl::Duration kStartTimeout = absl::Minutes(10);

// One of a job's two replicas. It has two nodes, of one rank each.
class Replica {
 public:
  explicit Replica(int first_rank = 2, const RunOptions& options = {})
      : first_(first_rank), options_(options) {
    for (const int index : {0, 1}) Replace(index);
    Settle();
  }

  FakeJob& operator[](int index) { return *nodes_[index]; }

  void Replace(int index) {
    RunOptions options = options_;
    options.ranks_per_replica = 2;
    options.node = first_ + index;
    options.nodes = 4;
    nodes_[index] = std::make_unique<FakeJob>(1, options);
    nodes_[index]->status = status_;
    known_[index] = {.node = options.node, .present = true};
  }

  void SetInReach(int index, bool in_reach) {
    known_[index].present = in_reach;
    Settle();
  }

  void End(int index, const Exit& exit) {
    nodes_[index]->End(first_ + index, exit);
    Settle();
  }

  void Advance(absl::Duration duration) {
    for (const auto& node : nodes_) node->Advance(duration);
    Settle();
  }

  void Train() {
    const ReplicaId rank{first_};
    const LaunchId launch = nodes_[0]->launch(first_);
    status_.quorum = QuorumId{Raw(status_.quorum) + 1};
    status_.replicas = {{.replica = rank, .launch = launch, .connected = true}};
    Send(event::Connected{rank, launch});
    Send(event::QuorumFormed{.quorum = status_.quorum, .members = {rank}});
    Send(event::Committed{rank, launch, status_.quorum, 1});
  }

  void FinishTraining() {
    status_.finished = true;
    Send(event::Finished{1});
  }

  void Send(const Event& event) {
    for (const auto& node : nodes_) {
      node->status = status_;
      node->Send(event);
    }
    Settle();
  }

  // Enough rounds of heartbeats for all that follows from one change.
  void Settle() {
    for (int round = 0; round < 6; ++round) {
      for (const int index : {0, 1}) {
        agents::KnownPart& known = known_[index];
        if (!known.present) continue;
        if (known.part.exit != nodes_[index]->part.exit) known.exit_heard = ++exits_;
        known.part = nodes_[index]->part;
      }
      agents::ReplicaPlan plan = agents::PlanReplica(known_);
      plan.others_run = others_run;
      for (const int index : {0, 1}) {
        nodes_[index]->supervisor.OnPlan(known_[index].present ? std::optional(plan)
                                                               : std::nullopt);
        nodes_[index]->Tick();
      }
    }
  }

  Actions Take() {
    Actions all = nodes_[0]->Take();
    for (std::string& action : nodes_[1]->Take()) all.push_back(std::move(action));
    return all;
  }

  bool others_run = true;

 private:
  int first_;
  RunOptions options_;
  JobStatus status_;
  std::array<std::unique_ptr<FakeJob>, 2> nodes_;
  std::array<agents::KnownPart, 2> known_;
  std::uint64_t exits_ = 0;
};

Replica Training(int first_rank = 2, const RunOptions& options = {}) {
  Replica replica(first_rank, options);
  replica.Train();
  replica.Take();
  return replica;
}

// The second node goes, and the first one's rank is killed for it.
Replica LackingANode(int first_rank) {
  Replica replica = Training(first_rank);
  replica.SetInReach(1, false);
  replica[0].supervisor.OnShardLost("it is silent");
  replica.Settle();
  replica.End(0, {.signal = SIGKILL});
  replica.Take();
  return replica;
}

TEST(ReplicaNodesTest, AllNodesStartAndKnowTheReplicaByItsFirstShardsLaunch) {
  Replica replica;
  EXPECT_THAT(replica.Take(), ElementsAre("start 2", "start 3"));
  ASSERT_NE(replica[0].launch(2), replica[1].launch(3));
  replica.Send(event::RestartAsked{ReplicaId{2}, replica[0].launch(2)});
  EXPECT_THAT(replica.Take(), ElementsAre("SIGTERM 2", "SIGTERM 3"));
}

TEST(ReplicaNodesTest, ADeathEndsTheOtherNodesRanksAndNoneStartsUntilAllHaveGone) {
  for (const int dead : {0, 1}) {
    Replica replica = Training();
    replica.End(dead, {.signal = SIGSEGV});
    EXPECT_THAT(replica.Take(), ElementsAre(absl::StrCat("SIGKILL ", 3 - dead)));
    replica.Advance(absl::Minutes(1));
    EXPECT_THAT(replica.Take(), IsEmpty());
    replica.End(1 - dead, {.signal = SIGKILL});
    EXPECT_THAT(replica.Take(),
                ElementsAre("confirm 2 restart", "start 2", "confirm 2 restart", "start 3"));
    replica.Train();
    for (const int index : {0, 1}) {
      EXPECT_THAT(replica[index].warnings,
                  Contains(HasSubstr(absl::StrCat("rank ", 2 + dead, " was killed by SIGSEGV"))));
    }
  }
}

TEST(ReplicaNodesTest, OfTwoEqualErrorsTheFirstIsTheCauseAndBothNodesGiveUp) {
  Replica replica = Training(2, {.max_restarts = 0});
  replica[0].dying = {2};
  replica.End(1, {.status = 7});
  replica.End(0, {.status = 1});
  for (const int index : {0, 1}) {
    ASSERT_TRUE(replica[index].supervisor.done());
    EXPECT_EQ(replica[index].Finish(), 1);
    EXPECT_THAT(replica[index].log, Contains(HasSubstr("rank 3 exited with status 7 and has no")));
  }
}

TEST(ReplicaNodesTest, ANodeWhoseRanksHaveSucceededStartsThemAgainIfAnothersFail) {
  Replica replica;
  replica.Take();
  replica.End(0, {});
  EXPECT_FALSE(replica[0].supervisor.done());
  replica.End(1, {.status = 1});
  EXPECT_THAT(replica.Take(), testing::IsSupersetOf({"start 2", "start 3"}));
  for (const int index : {0, 1}) replica.End(index, {});
  for (const int index : {0, 1}) {
    ASSERT_TRUE(replica[index].supervisor.done());
    EXPECT_EQ(replica[index].Finish(), 0);
  }
}

TEST(ReplicaNodesTest, RanksThatTrainOutliveTheirNodesLossOfTheCoordinator) {
  for (const int apart : {0, 1}) {
    Replica replica = Training();
    replica.SetInReach(apart, false);
    replica.Advance(absl::Minutes(5));
    replica.SetInReach(apart, true);
    replica.Advance(absl::Minutes(5));
    EXPECT_THAT(replica.Take(), IsEmpty());
  }
}

TEST(ReplicaNodesTest, RanksThatAreStartingAreKilledForALostNode) {
  Replica replica;
  replica.Take();
  replica.SetInReach(0, false);
  replica.Advance(kHeartbeatTimeout / 2);
  EXPECT_THAT(replica.Take(), IsEmpty());
  replica.Advance(kHeartbeatTimeout);
  EXPECT_THAT(replica.Take(), ElementsAre("SIGKILL 3"));
}

TEST(ReplicaNodesTest, ARankThatHasLostAnotherIsKilledUnlessTrainingHasFinished) {
  Replica replica = Training();
  replica[1].supervisor.OnShardLost("rank 2 sent no heartbeat for 5s");
  replica.Settle();
  EXPECT_THAT(replica.Take(), ElementsAre("SIGKILL 3"));

  Replica finished = Training();
  finished.FinishTraining();
  finished[0].supervisor.OnShardLost("rank 3 has gone");
  finished.Advance(absl::Hours(1));
  EXPECT_THAT(finished.Take(), IsEmpty());
}

TEST(ReplicaNodesTest, TheRestWaitForAsLongAsTheJobGoesOnAndStartWithASuccessor) {
  Replica replica = LackingANode(2);
  replica.Advance(3 * kStartTimeout);
  EXPECT_THAT(replica[0].Take(), IsEmpty());
  EXPECT_THAT(replica[0].warnings, Contains(HasSubstr("rank 3 was lost with host 3")));
  EXPECT_THAT(replica[0].log, Contains("waiting for host 3, to start the replica of ranks 2-3"));
  replica.Replace(1);
  replica.Settle();
  EXPECT_THAT(replica.Take(), ElementsAre("start 2", "start 3"));
}

TEST(ReplicaNodesTest, ASuccessorDoesNotJoinTheStartThatItsPredecessorWasIn) {
  Replica replica;
  replica.Take();
  replica.Replace(1);
  replica.Settle();
  replica.Advance(kHeartbeatTimeout);
  EXPECT_THAT(replica.Take(), ElementsAre("SIGKILL 2"));
  replica.End(0, {.signal = SIGKILL});
  EXPECT_THAT(replica.Take(), ElementsAre("confirm 2 restart", "start 2", "start 3"));
}

TEST(ReplicaNodesTest, WithoutOtherReplicasTheWaitEndsInAFailure) {
  Replica replica = LackingANode(2);
  replica.others_run = false;
  replica.Settle();
  replica.Advance(kStartTimeout - absl::Seconds(1));
  EXPECT_FALSE(replica[0].supervisor.done());
  replica.Advance(absl::Seconds(1));
  ASSERT_TRUE(replica[0].supervisor.done());
  EXPECT_EQ(replica[0].Finish(), 1);
  EXPECT_THAT(replica[0].log, Contains(HasSubstr("(--start-timeout) of waiting for host 3")));
}

TEST(ReplicaNodesTest, AJobThatFinishesWithoutAReplicaHasFailedOnlyIfThatHasRankZero) {
  for (const int first_rank : {0, 2}) {
    Replica replica = LackingANode(first_rank);
    replica.FinishTraining();
    replica.others_run = false;
    replica.Settle();
    EXPECT_EQ(replica[0].supervisor.done(), first_rank != 0);
    replica.Advance(kStartTimeout);
    ASSERT_TRUE(replica[0].supervisor.done());
    EXPECT_EQ(replica[0].Finish(), first_rank == 0 ? 1 : 0);
  }
}

TEST(ReplicaNodesTest, ANodeThatIsStoppedLeavesAtOnceAndTheRestDoNotTakeThatForTheEnd) {
  Replica replica = Training();
  replica[1].supervisor.Interrupt(SIGTERM, SIGTERM);
  replica.Send(event::Left{ReplicaId{2}, replica[0].launch(2)});
  replica.End(1, {});
  EXPECT_TRUE(replica[1].supervisor.done());
  replica.SetInReach(1, false);
  EXPECT_THAT(replica[0].Take(), IsEmpty());
  replica.End(0, {});
  EXPECT_THAT(replica[0].Take(), ElementsAre("confirm 2 restart"));
  EXPECT_FALSE(replica[0].supervisor.done());
}

TEST(ReplicaNodesTest, ADrillOnOneNodeUsesUpNoRestartOnAnother) {
  Replica replica = Training(2, {.max_restarts = 0, .drill = {.kind = DrillKind::kKill}});
  replica[1].status.held_below = true;
  replica.Advance(DrillOptions().interval);
  ASSERT_THAT(replica.Take(), ElementsAre("SIGKILL 3"));
  for (const int index : {1, 0}) replica.End(index, {.signal = SIGKILL});
  EXPECT_THAT(replica.Take(), testing::IsSupersetOf({"start 2", "start 3"}));
}

}  // namespace
}  // namespace muster::launch
