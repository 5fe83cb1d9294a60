// Steps that change the state before they commit, with replicas on threads.

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "state/checkpoint/folder.h"
#include "support/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr std::int64_t kEarlyStep = 5;

// Step kEarlyStep spoils a weight until it commits, so a copy from meanwhile shows in the result.
// `attempt` ends each try at that step.
Trainer::Body ChangeEarly(Trainer::Body attempt = Trainer::Train) {
  return [attempt = std::move(attempt), changed = false](Trainer& self, Step& step) mutable {
    if (step.number() != kEarlyStep) return Trainer::Train(self, step);
    step.MarkIrreversible();
    if (!std::exchange(changed, true)) ++self.model().weights().back();
    absl::Status result = attempt(self, step);
    if (result.ok() && !step.redone()) --self.model().weights().back();
    return result;
  };
}

class IrreversibleTest : public testing::Test {
 protected:
  Replica::Options Saving(Replica::Options options) const {
    options.checkpoint_dir = dir_.path();
    return options;
  }

  const TempDir dir_;
};

TEST_F(IrreversibleTest, ANewcomerWaitsForTheCommit) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.min_replicas = 2;
  const TestJob job(options);
  std::atomic<bool> newcomer_waits = false;
  Trainer survivor(job.OptionsFor(0), ChangeEarly([&](Trainer& self, Step& step) {
                     self.model().Reduce(step);
                     EXPECT_TRUE(Eventually([&] { return newcomer_waits.load(); }));
                     self.model().CommitAndApply(step);
                     return absl::OkStatus();
                   }));
  EXPECT_FALSE(Trainer(job.OptionsFor(1), Trainer::CrashAt(kEarlyStep)).Wait().ok());
  Trainer newcomer(job.OptionsFor(1));
  EXPECT_TRUE(job.AwaitActivity(1, "waiting for a quorum"));
  newcomer_waits = true;
  ExpectUndisturbedResult({&survivor, &newcomer});
  EXPECT_EQ(newcomer.attempts(), kSteps - kEarlyStep - 1);
}

TEST_F(IrreversibleTest, AFailureSavesNothing) {
  Trainer alone(Saving({}), ChangeEarly(Trainer::CrashAt(kEarlyStep)));
  EXPECT_THAT(alone.Wait(), StatusIs(StatusCode::kInternal, "a crash"));
  EXPECT_THAT(CheckpointFolder::Open(dir_.path(), {}, 1)->List().value(), IsEmpty());
}

TEST_F(IrreversibleTest, NorDoesOneOfARankWhoseSiblingHasChangedItsShard) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  const auto options_for = [&](int rank) {
    Replica::Options options = Saving(job.OptionsFor(rank));
    options.ranks_per_replica = 2;
    return options;
  };
  std::atomic<bool> changed = false;
  Trainer first(options_for(0), [&](Trainer& self, Step& step) {
    if (step.number() != kEarlyStep) return Trainer::Train(self, step);
    EXPECT_TRUE(Eventually([&] { return changed.load(); }));
    return absl::InternalError("a crash");
  });
  Trainer second(options_for(1), ChangeEarly([&](Trainer& self, Step& step) {
                   changed = true;
                   return Trainer::Train(self, step);
                 }));
  EXPECT_THAT(first.Wait(), StatusIs(StatusCode::kInternal, "a crash"));
  EXPECT_THAT(second.Wait(), StatusIs(StatusCode::kAborted, HasSubstr("irreversible")));
  EXPECT_THAT(CheckpointFolder::Open(dir_.path(), {.count = 2}, 1)->List().value(), IsEmpty());
}

TEST_F(IrreversibleTest, ALeaveWaitsForTheCommitAndTheBuffersAreKeptUntilThen) {
  std::array<std::int64_t, 1> tries = {0};
  Replica::Options options;
  options.buffers = {{"tries", tries}};
  Trainer alone(options, ChangeEarly([&](Trainer& self, Step& step) {
                  ++tries[0];
                  if (self.attempts() > kEarlyStep + 1) return Trainer::Train(self, step);
                  self.replica().LeaveAfterStep();
                  step.Veto("once");
                  return absl::OkStatus();
                }));
  EXPECT_TRUE(IsLeft(alone.Wait())) << alone.Wait();
  EXPECT_EQ(alone.model().Digest(), ToyModel::DigestAfter(kEarlyStep + 1));
  EXPECT_EQ(tries[0], 2);
}

TEST_F(IrreversibleTest, ASkipThatDidNotCountIsNotMadeBehindTheProgramsBack) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  const auto skip = [](Trainer& /*self*/, Step& step) {
    step.Skip();
    return absl::OkStatus();
  };
  Trainer a(job.OptionsFor(0), ChangeEarly(skip));
  Trainer b(job.OptionsFor(1), ChangeEarly([&](Trainer& self, Step& step) {
              if (self.attempts() > kEarlyStep + 1) return skip(self, step);
              step.Veto("once");
              return absl::OkStatus();
            }));
  for (Trainer* trainer : {&a, &b}) {
    EXPECT_OK(trainer->Wait());
    EXPECT_EQ(trainer->model().Digest(), ToyModel::DigestAfter(kSteps, kEarlyStep));
  }
}

}  // namespace
}  // namespace muster::test
