// Checkpoints as a program sees them, with replicas on threads.

#include <atomic>
#include <filesystem>
#include <string>
#include <vector>

#include "state/checkpoint/folder.h"
#include "support/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class CheckpointTest : public testing::Test {
 protected:
  Replica::Options Saving(Replica::Options options, std::int64_t every = 1000) const {
    options.checkpoint_dir = dir_.path();
    options.checkpoint_every = every;
    return options;
  }

  // Leaves one more checkpoint, of that step.
  void TrainAloneTo(std::int64_t steps) const {
    ToyModel model(0);
    ASSERT_OK_AND_ASSIGN(Replica replica, Replica::Create(model.state(), Saving({})));
    ASSERT_OK(replica.Run(steps, [&](Step& step) {
      model.Reduce(step);
      model.CommitAndApply(step);
      return absl::OkStatus();
    }));
  }

  std::vector<std::int64_t> Steps() const {
    std::vector<std::int64_t> steps;
    const std::vector<CheckpointId> ids = folder_.List().value();
    steps.reserve(ids.size());
    for (const CheckpointId id : ids) steps.push_back(id.step);
    return steps;
  }

  // In its last byte, so that the whole of it has been read into the state when that shows.
  void Damage(std::size_t index) const {
    const std::string path = folder_.PathOf(folder_.List()->at(index)) + "/state.safetensors";
    std::string bytes = ReadFile(path);
    bytes.back() = static_cast<char>(~bytes.back());
    WriteFile(path, bytes);
  }

  const TempDir dir_;
  const CheckpointFolder folder_ = CheckpointFolder::Open(dir_.path(), {}, 1).value();
};

TEST_F(CheckpointTest, OneIsWrittenEverySoManyStepsAndAtTheEnd) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  const auto await_the_disk = [&](Trainer& self, Step& step) {
    if (step.number() == 12) {
      EXPECT_TRUE(Eventually([&] { return std::ranges::count(Steps(), step.number()) == 1; }));
    }
    return Trainer::Train(self, step);
  };
  Trainer a(Saving(job.OptionsFor(0), 12), await_the_disk);
  Trainer b(Saving(job.OptionsFor(1), 12));
  ExpectUndisturbedResult({&a, &b});
  EXPECT_THAT(Steps(), ElementsAre(kSteps, 12));
}

TEST_F(CheckpointTest, AJobResumesWithAnotherNumberOfReplicasAndNoStateTravels) {
  TrainAloneTo(7);
  const TestJob job(TestJob::WithLongTimeouts(3));
  Trainer a(Saving(job.OptionsFor(0)));
  Trainer b(Saving(job.OptionsFor(1)));
  Trainer c(Saving(job.OptionsFor(2)));
  ExpectUndisturbedResult({&a, &b, &c});
  EXPECT_EQ(c.attempts(), kSteps - 7);
  EXPECT_THAT(job.Events<event::Healed>(), testing::IsEmpty());
}

TEST_F(CheckpointTest, AFinishedJobThatIsRunAgainTakesNoStep) {
  TrainAloneTo(kSteps);
  Trainer again(Saving({}));
  ExpectUndisturbedResult({&again});
  EXPECT_EQ(again.attempts(), 0);
}

TEST_F(CheckpointTest, ADamagedOneGivesWayToTheOneBeforeLoudly) {
  TrainAloneTo(4);
  TrainAloneTo(9);
  Damage(0);
  testing::internal::CaptureStderr();
  Trainer resumed(Saving({}));
  ExpectUndisturbedResult({&resumed});
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("error: rank 0 passes over the checkpoint of step 9"),
                    HasSubstr("the checksum of the buffer \"weights\" is wrong"),
                    HasSubstr("warning: rank 0 loaded step 4")));
  EXPECT_EQ(resumed.attempts(), kSteps - 4);
}

TEST_F(CheckpointTest, IfAllAreDamagedTheJobFailsAndNeverStartsAfresh) {
  TrainAloneTo(4);
  Damage(0);
  EXPECT_THAT(Trainer(Saving({})).Wait(),
              StatusIs(StatusCode::kDataLoss, HasSubstr("no replica has a usable state")));
  EXPECT_THAT(Steps(), ElementsAre(4));
}

TEST_F(CheckpointTest, OneOfAnotherModelOrOfALongerJobIsRefusedByName) {
  TrainAloneTo(3);
  EXPECT_THAT(Trainer(Saving({}), Trainer::Train, /*size=*/999).Wait(),
              StatusIs(StatusCode::kFailedPrecondition,
                       AllOf(HasSubstr("i64[999]"), HasSubstr(dir_.path()))));
  TrainAloneTo(kSteps + 1);
  EXPECT_THAT(Trainer(Saving({})).Wait(),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("has 21 steps")));
}

TEST_F(CheckpointTest, OnlyTheLastMemberToLeaveWritesOne) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  Trainer first(Saving(job.OptionsFor(0)), Trainer::LeaveAfter(3));
  Trainer last(Saving(job.OptionsFor(1)), Trainer::LeaveAfter(6));
  EXPECT_TRUE(IsLeft(first.Wait())) << first.Wait();
  EXPECT_TRUE(IsLeft(last.Wait())) << last.Wait();
  EXPECT_EQ(Steps().at(0), 7);

  Trainer resumed(Saving({}));
  ExpectUndisturbedResult({&resumed});
}

TEST_F(CheckpointTest, ALeaverWhoseCoordinatorHasGoneWritesOneAllTheSame) {
  TestJob job(TestJob::WithLongTimeouts(1));
  std::atomic<bool> open = false;
  Trainer leaver(Saving(job.OptionsFor(0)), [&](Trainer& self, Step& step) {
    if (step.number() == 5) self.replica().LeaveAfterStep();
    return Trainer::PauseAt(5, open)(self, step);
  });
  ASSERT_TRUE(leaver.AwaitStep(5));
  job.StopCoordinator();
  open = true;

  EXPECT_TRUE(Eventually([&] { return Steps() == std::vector<std::int64_t>{6}; }));
  job.RestartCoordinator();
  EXPECT_TRUE(IsLeft(leaver.Wait())) << leaver.Wait();
}

TEST_F(CheckpointTest, ASurvivorWritesOneWhenTheJobFailsForWantOfMembers) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.shrink_only = true;
  options.min_replicas = 2;
  const TestJob job(options);
  Trainer dying(Saving(job.OptionsFor(0)), Trainer::CrashAt(5));
  Trainer survivor(Saving(job.OptionsFor(1)));
  EXPECT_THAT(survivor.Wait(), StatusIs(StatusCode::kAborted, HasSubstr("the job failed")));
  EXPECT_THAT(Steps(), ElementsAre(5));
}

TEST_F(CheckpointTest, AMemberThatWaitsForItsStepsOutcomeCanLeaveAndWritesOne) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.min_replicas = 2;
  const TestJob job(options);
  std::atomic<bool> reduced = false;
  Trainer survivor(Saving(job.OptionsFor(0)), [&](Trainer& self, Step& step) {
    self.model().Reduce(step);
    reduced = step.number() == 5;
    self.model().CommitAndApply(step);
    return absl::OkStatus();
  });
  Trainer dying(Saving(job.OptionsFor(1)), [&](Trainer& self, Step& step) {
    if (step.number() < 5) return Trainer::Train(self, step);
    self.model().Reduce(step);
    EXPECT_TRUE(Eventually([&] { return reduced.load(); }));
    return absl::InternalError("a crash");
  });
  EXPECT_FALSE(dying.Wait().ok());
  ASSERT_TRUE(job.AwaitActivity(0, "waiting for a quorum"));
  survivor.replica().LeaveAfterStep();
  EXPECT_TRUE(IsLeft(survivor.Wait())) << survivor.Wait();
  EXPECT_THAT(Steps(), ElementsAre(5));
}

TEST_F(CheckpointTest, TheFinalOneIsWrittenAlthoughTheFirstMemberDiesAfterTheLastVote) {
  const TestJob job(TestJob::WithLongTimeouts(2));
  Trainer dying(Saving(job.OptionsFor(0)), [](Trainer& self, Step& step) {
    const absl::Status status = Trainer::Train(self, step);
    return step.number() == kSteps - 1 ? absl::InternalError("a crash") : status;
  });
  Trainer survivor(Saving(job.OptionsFor(1)));
  ExpectUndisturbedResult({&survivor});
  EXPECT_THAT(Steps(), ElementsAre(kSteps));
}

TEST_F(CheckpointTest, OneThatComesWhileAnOlderIsReadIsReadToo) {
  TrainAloneTo(4);
  ToyModel model(0);
  int loads = 0;
  const StateCallbacks slow = {.save = [&]() -> absl::StatusOr<State> { return model.state(); },
                               .load =
                                   [&](const ReceivedState& /*received*/) {
                                     if (++loads == 1) TrainAloneTo(9);
                                     return absl::OkStatus();
                                   },
                               .in_place = true};
  ASSERT_OK_AND_ASSIGN(Replica replica, Replica::CreateWithCallbacks(slow, Saving({})));
  EXPECT_EQ(replica.Next(kSteps).value()->number(), 9);
  EXPECT_EQ(model.Digest(), ToyModel::DigestAfter(9));
}

TEST_F(CheckpointTest, AUrlIsRefusedWithoutPython) {
  Replica::Options options;
  options.checkpoint_dir = "s3://bucket/run";
  ToyModel model(0);
  EXPECT_THAT(Replica::Create(model.state(), options),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("only the Python package opens")));
}

// Its files must never change: users have checkpoints like it.
TEST_F(CheckpointTest, OneOfFormat1Opens) {
  std::filesystem::copy("checkpoints/format-1", dir_.path(),
                        std::filesystem::copy_options::recursive);
  Trainer resumed(Saving({}));
  ExpectUndisturbedResult({&resumed});
  EXPECT_EQ(resumed.attempts(), kSteps - 12);
}

TEST_F(CheckpointTest, OneOfALaterFormatIsRefusedAndNotPassedOver) {
  TrainAloneTo(3);
  std::filesystem::copy("checkpoints/format-999", dir_.path(),
                        std::filesystem::copy_options::recursive);
  EXPECT_THAT(Trainer(Saving({})).Wait(),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("it has format 999")));
}

}  // namespace
}  // namespace muster::test
