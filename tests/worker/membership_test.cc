// Leaving in order, hot spares and shrink-only, with replicas on threads.

#include <array>
#include <atomic>
#include <cstdint>

#include "support/status.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(MembershipTest, AMemberThatLeavesAfterItsStepHasNoneRedone) {
  const TestJob job(TestJob::WithLongTimeouts(3));
  Trainer leaver(job.OptionsFor(0), Trainer::LeaveAfter(5));
  Trainer b(job.OptionsFor(1));
  Trainer c(job.OptionsFor(2));
  EXPECT_THAT(leaver.Wait(), StatusIs(StatusCode::kCancelled, HasSubstr("at step 6")));
  EXPECT_TRUE(IsLeft(leaver.Wait()));
  ExpectUndisturbedResult({&b, &c});
  EXPECT_EQ(b.attempts(), kSteps);
  EXPECT_EQ(c.attempts(), kSteps);
  EXPECT_EQ(leaver.model().Digest(), ToyModel::DigestAfter(6));
}

TEST(MembershipTest, LeavingAfterTheLastStepIsANormalEnd) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  Trainer leaver(job.OptionsFor(0), Trainer::LeaveAfter(kSteps - 1));
  Trainer b(job.OptionsFor(1));
  ExpectUndisturbedResult({&leaver, &b});
}

TEST(MembershipTest, AReplicaThatWaitsForAQuorumCanLeave) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  Trainer waiting(job.OptionsFor(0));
  ASSERT_TRUE(job.AwaitActivity(0, "waiting for a quorum"));
  waiting.replica().LeaveAfterStep();
  EXPECT_TRUE(IsLeft(waiting.Wait())) << waiting.Wait();
}

TEST(MembershipTest, AHotSpareHasNoShareAndTakesOverWithoutHealing) {
  QuorumOptions options = TestJob::WithLongTimeouts(3);
  options.min_replicas = options.max_replicas = 2;
  const TestJob job(options);
  Trainer dying(job.OptionsFor(0), Trainer::CrashAt(5));
  Trainer b(job.OptionsFor(1));
  Trainer spare(job.OptionsFor(2), [](Trainer& self, Step& step) {
    EXPECT_EQ(step.active_members(), 2);
    EXPECT_EQ(step.spare(), step.members() == 3);
    EXPECT_EQ(step.Share(8).size(), step.spare() ? 0 : 4);
    return Trainer::Train(self, step);
  });
  ExpectUndisturbedResult({&b, &spare});
  EXPECT_THAT(job.Events<event::QuorumFormed>().back().healing, IsEmpty());
}

TEST(MembershipTest, AJobOfFixedSizeWaitsForAReplacement) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.min_replicas = options.max_replicas = 2;
  const TestJob job(options);
  Trainer a(job.OptionsFor(0), [](Trainer& self, Step& step) {
    EXPECT_EQ(step.members(), 2);
    return Trainer::Train(self, step);
  });
  EXPECT_FALSE(Trainer(job.OptionsFor(1), Trainer::CrashAt(5)).Wait().ok());
  ASSERT_TRUE(job.AwaitActivity(0, "waiting for a quorum"));
  Trainer replacement(job.OptionsFor(1));
  ExpectUndisturbedResult({&a, &replacement});
}

TEST(MembershipTest, ShrinkOnlyLetsNoNewProcessIn) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.shrink_only = true;
  const TestJob job(options);
  std::atomic<bool> open = false;
  Trainer a(job.OptionsFor(0), Trainer::PauseAt(8, open));
  EXPECT_FALSE(Trainer(job.OptionsFor(1), Trainer::CrashAt(5)).Wait().ok());
  for (const int rank : {1, 2}) {
    EXPECT_THAT(Trainer(job.OptionsFor(rank)).Wait(),
                StatusIs(StatusCode::kFailedPrecondition, HasSubstr("--shrink-only")));
  }
  open = true;
  ExpectUndisturbedResult({&a});
}

TEST(MembershipTest, ShrinkOnlyNeverGoesBelowTheMinimum) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.shrink_only = true;
  options.min_replicas = 2;
  const TestJob job(options);
  Trainer a(job.OptionsFor(0));
  Trainer b(job.OptionsFor(1), Trainer::CrashAt(5));
  EXPECT_THAT(a.Wait(), StatusIs(StatusCode::kAborted, HasSubstr("it has lost rank 1")));
}

TEST(MembershipTest, StartedReductionsAreWholeAtTheCommitOrTheStepComesAgain) {
  const TestJob job(TestJob::WithLongTimeouts(3));
  const auto overlap = [](Trainer& self, Step& step) {
    std::array<std::array<std::int64_t, 1>, 3> counts = {{{1}, {2}, {3}}};
    for (auto& count : counts) step.StartAllreduce(count);
    if (step.member_index() == 2 && step.number() == 5) {
      self.replica().Abandon(absl::InternalError("a crash"));
      return absl::OkStatus();
    }
    self.model().Reduce(step);
    std::array<std::int64_t, 1> last = {step.member_index()};
    step.StartAllreduce(last, {.op = ReduceOp::kMax});
    if (self.model().CommitAndApply(step)) {
      EXPECT_EQ(counts[2][0], 3 * step.members());
      EXPECT_EQ(last[0], step.members() - 1);
    }
    return absl::OkStatus();
  };
  Trainer a(job.OptionsFor(0), overlap);
  Trainer b(job.OptionsFor(1), overlap);
  Trainer dying(job.OptionsFor(2), overlap);
  ExpectUndisturbedResult({&a, &b});
  EXPECT_THAT(dying.Wait(), StatusIs(StatusCode::kInternal, "a crash"));
}

}  // namespace
}  // namespace muster::test
