// Replicas of two ranks, each rank on a thread. Ranks 0 and 1 make one, and 2 and 3 the other.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "support/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::SizeIs;

class ShardTest : public testing::Test {
 protected:
  Trainer& Start(const TestJob& job, int rank, Trainer::Body body = Trainer::Train) {
    Replica::Options options = job.OptionsFor(rank);
    options.world_size = std::max(*options.world_size, rank / 2 * 2 + 2);
    options.ranks_per_replica = 2;
    options.checkpoint_dir = checkpoint_dir_;
    return *(ranks_[rank] = &trainers_.emplace_back(options, std::move(body)));
  }

  // Each rank has an ordinary body, but for one.
  void StartFour(const TestJob& job, int odd_rank = -1, const Trainer::Body& body = {}) {
    for (const int rank : {3, 2, 1, 0}) Start(job, rank, rank == odd_rank ? body : Trainer::Train);
  }

  // Every shard starts from the weights of that rank of the first replica.
  void ExpectResult(std::initializer_list<int> ranks, std::int64_t skipped = -1) {
    for (const int rank : ranks) {
      EXPECT_OK(ranks_[rank]->Wait());
      EXPECT_EQ(ranks_[rank]->model().Digest(), ToyModel::DigestAfter(kSteps, skipped, rank % 2));
    }
  }

  std::optional<std::string> checkpoint_dir_;
  std::deque<Trainer> trainers_;
  std::map<int, Trainer*> ranks_;
};

TEST_F(ShardTest, EachShardIsHealedAndReducedWithItsOwnKind) {
  const TestJob job(TestJob::WithLongTimeouts(4));
  StartFour(job, 3, [](Trainer& self, Step& step) {
    EXPECT_EQ(self.replica().shard(), 1);
    EXPECT_EQ(std::pair(step.member_index(), step.members()), std::pair(1, 2));
    return Trainer::Train(self, step);
  });
  ExpectResult({0, 1, 2, 3});
  EXPECT_EQ(ranks_[3]->attempts(), kSteps);
  ASSERT_THAT(job.Events<event::Healed>(), SizeIs(1));
  EXPECT_EQ(job.Events<event::Healed>()[0].bytes, 2 * 8000);
}

TEST_F(ShardTest, OtherShardsGetTheListThatTheirFirstShardsRelayed) {
  QuorumOptions options = TestJob::WithLongTimeouts(4);
  options.largest_small_job = 1;
  const TestJob job(options);
  StartFour(job);
  ExpectResult({0, 1, 2, 3});
}

TEST_F(ShardTest, LosingEitherRankDiscardsItsReplicaAndBothHealWhenTheyReturn) {
  for (const int victim : {2, 3}) {
    QuorumOptions options = TestJob::WithLongTimeouts(4);
    options.min_replicas = 2;
    const TestJob job(options);
    StartFour(job, victim, Trainer::CrashAt(5));
    EXPECT_THAT(ranks_[victim ^ 1]->Wait(),
                StatusIs(StatusCode::kAborted,
                         HasSubstr(absl::StrCat("rank ", victim,
                                                " of this replica dropped out: a crash"))));
    EXPECT_FALSE(ranks_[victim]->Wait().ok());
    Start(job, 3);
    Start(job, 2);
    ExpectResult({0, 1, 2, 3});
    EXPECT_EQ(ranks_[0]->attempts(), kSteps + 1);
    EXPECT_EQ(ranks_[1]->attempts(), kSteps + 1);
  }
}

TEST_F(ShardTest, ASecondShardsVetoIsEveryRanks) {
  const TestJob job(TestJob::WithLongTimeouts(4));
  StartFour(job, 3, [](Trainer& self, Step& step) {
    if (self.attempts() != 4) return Trainer::Train(self, step);
    self.model().Reduce(step);
    step.Veto("not yet");
    return absl::OkStatus();
  });
  ExpectResult({0, 1, 2, 3});
  for (const auto& [rank, trainer] : ranks_) EXPECT_EQ(trainer->attempts(), kSteps + 1);
}

TEST_F(ShardTest, ASecondShardsSkipIsEveryRanksWhetherOrNotItReduced) {
  for (const bool reduces : {true, false}) {
    const TestJob job(TestJob::WithLongTimeouts(4));
    StartFour(job, 1, [reduces](Trainer& self, Step& step) {
      if (step.number() != 3) return Trainer::Train(self, step);
      if (reduces) self.model().Reduce(step);
      step.Skip();
      return absl::OkStatus();
    });
    ExpectResult({0, 1, 2, 3}, /*skipped=*/3);
  }
}

TEST_F(ShardTest, AnEarlySkipCountsAlthoughItFailsASlowerRanksReduction) {
  const TestJob job(TestJob::WithLongTimeouts(4));
  Start(job, 0, [&](Trainer& self, Step& step) {
    if (step.number() == 3) {
      std::array<std::int64_t, 1> any = {};
      while (!step.failed()) step.Allreduce(any);
    }
    return Trainer::Train(self, step);
  });
  Start(job, 1, [](Trainer& self, Step& step) {
    if (step.number() != 3) return Trainer::Train(self, step);
    step.Skip();
    return absl::OkStatus();
  });
  Start(job, 2);
  Start(job, 3);
  ExpectResult({0, 1, 2, 3}, /*skipped=*/3);
}

TEST_F(ShardTest, ADriftInOneShardIsFoundAndOnlyThatShardTravels) {
  const TestJob job(TestJob::WithLongTimeouts(6));
  StartFour(job, 3, [](Trainer& self, Step& step) {
    if (self.attempts() == 4) self.model().weights().back() ^= 1;
    return Trainer::Train(self, step);
  });
  for (const int rank : {4, 5}) Start(job, rank);  // For a majority.
  ExpectResult({0, 1, 2, 3, 4, 5});
  EXPECT_EQ(job.Events<event::Healed>().back().skipped_bytes, 8000);
}

TEST_F(ShardTest, ASecondShardThatAsksToLeaveTakesItsReplicaAndNoStepIsRedone) {
  const TestJob job(TestJob::WithLongTimeouts(4));
  StartFour(job, 3, Trainer::LeaveAfter(5));
  for (const int rank : {2, 3}) EXPECT_TRUE(IsLeft(ranks_[rank]->Wait())) << ranks_[rank]->Wait();
  ExpectResult({0, 1});
  EXPECT_EQ(ranks_[1]->attempts(), kSteps);
}

TEST_F(ShardTest, TheReplicaOfAStalledShardIsEvictedAndNotTheOneThatWaitsForIt) {
  QuorumOptions options = TestJob::WithLongTimeouts(4);
  options.heartbeat_timeout = absl::Seconds(5);
  options.step_timeout = absl::Seconds(3);
  const TestJob job(options);
  std::atomic<bool> open = false;
  StartFour(job, 1, Trainer::PauseAt(5, open));
  ExpectResult({2, 3});
  open = true;
  for (const int rank : {0, 1})
    EXPECT_TRUE(IsJobFinished(ranks_[rank]->Wait())) << ranks_[rank]->Wait();
  ASSERT_THAT(job.Events<event::Evicted>(), SizeIs(1));
  EXPECT_EQ(job.Events<event::Evicted>()[0].replica, ReplicaId{0});
}

TEST_F(ShardTest, AJobResumesFromTheShardsThatItsLastReplicaWrote) {
  const TempDir dir;
  checkpoint_dir_ = dir.path();
  const TestJob first(TestJob::WithLongTimeouts(2));
  Start(first, 0);
  Start(first, 1, Trainer::LeaveAfter(5));
  for (const int rank : {0, 1}) EXPECT_TRUE(IsLeft(ranks_[rank]->Wait())) << ranks_[rank]->Wait();

  const TestJob second(TestJob::WithLongTimeouts(4));
  StartFour(second);
  ExpectResult({0, 1, 2, 3});
  EXPECT_EQ(ranks_[3]->attempts(), kSteps - 6);
}

TEST_F(ShardTest, RanksThatMakeDifferentCallsAreToldSo) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  Start(job, 0);
  Replica::Options options = job.OptionsFor(1);
  options.ranks_per_replica = 2;
  ASSERT_OK_AND_ASSIGN(Replica other, Replica::Create({}, options));
  const auto says_so = HasSubstr("rank 1 asks for the next of 7 steps while the first asks");
  EXPECT_THAT(std::string(other.Next(7).status().message()), says_so);
  EXPECT_THAT(std::string(ranks_[0]->Wait().message()), says_so);
}

TEST_F(ShardTest, AMissingRankIsNamedByEitherOfTheTwo) {
  for (const int rank : {0, 1}) {
    const TestJob job(TestJob::WithLongTimeouts(2));
    Replica::Options options = job.OptionsFor(rank);
    options.ranks_per_replica = 2;
    options.connect_timeout = absl::Seconds(2);
    EXPECT_THAT(Replica::Create({}, options), StatusIs(StatusCode::kDeadlineExceeded,
                                                       HasSubstr(absl::StrCat("rank ", 1 - rank))));
  }
}

TEST_F(ShardTest, ASizeThatDoesNotDivideTheWorldIsRefused) {
  EXPECT_THAT(Replica::Create({}, {.ranks_per_replica = 2}),
              StatusIs(StatusCode::kInvalidArgument,
                       AllOf(HasSubstr("ranks_per_replica is 2"), HasSubstr("world of 1"))));
}

}  // namespace
}  // namespace muster::test
