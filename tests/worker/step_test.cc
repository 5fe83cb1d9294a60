// The step loop as a program sees it, with replicas on threads and a real coordinator.

#include <array>
#include <atomic>
#include <stdexcept>
#include <utility>
#include <vector>

#include "support/status.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::SizeIs;

TEST(StepTest, AReplicaWithNoCoordinatorTrainsAlone) {
  Trainer alone({});
  ExpectUndisturbedResult({&alone});
}

TEST(StepTest, AllStartFromOneReplicasStateAndShareEachStep) {
  TestJob job(TestJob::WithLongTimeouts(3));
  Trainer a(job.OptionsFor(0));
  Trainer b(job.OptionsFor(1));
  Trainer c(job.OptionsFor(2));
  ExpectUndisturbedResult({&a, &b, &c});
  EXPECT_EQ(a.attempts(), kSteps);
  EXPECT_THAT(job.Events<event::QuorumFormed>(), SizeIs(1));
}

TEST(StepTest, AStateThatTheProgramLoadedIsWhereTheJobStarts) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Replica::Options resumed = job.OptionsFor(1);
  resumed.initial_step = kSteps;
  Trainer fresh(job.OptionsFor(0));
  Trainer loaded(resumed);
  EXPECT_OK(fresh.Wait());
  EXPECT_EQ(fresh.attempts(), 0);
  EXPECT_EQ(fresh.model().Digest(), ToyModel(1).Digest());
}

TEST(StepTest, ANewcomerHealsAndNoStepIsRedone) {
  TestJob job(TestJob::WithLongTimeouts(2));
  std::atomic<bool> open = false;
  Trainer a(job.OptionsFor(0), Trainer::PauseAt(5, open));
  Trainer b(job.OptionsFor(1));
  ASSERT_TRUE(a.AwaitStep(5));
  Trainer newcomer(job.OptionsFor(2));
  ASSERT_TRUE(job.AwaitActivity(2, "following"));
  open = true;

  ExpectUndisturbedResult({&a, &b, &newcomer});
  EXPECT_EQ(a.attempts(), kSteps);
  EXPECT_EQ(job.Events<event::Healed>().back().sources, std::vector({ReplicaId{0}, ReplicaId{1}}));
}

TEST(StepTest, ALatecomerGetsJobFinishedAndNeverANormalEnd) {
  TestJob job(TestJob::WithLongTimeouts(1));
  ASSERT_OK(Trainer(job.OptionsFor(0)).Wait());
  const absl::Status late = Trainer(job.OptionsFor(1)).Wait();
  EXPECT_TRUE(IsJobFinished(late)) << late;
  EXPECT_FALSE(IsJobFinished(absl::OutOfRangeError(late.message())));
}

TEST(StepTest, AVetoedStepIsRedoneByAll) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Trainer a(job.OptionsFor(0));
  Trainer b(job.OptionsFor(1), [vetoes = 0](Trainer& self, Step& step) mutable {
    if (step.number() != 3 || ++vetoes > 4) return Trainer::Train(self, step);
    self.model().Reduce(step);
    step.Veto("not yet");
    return absl::OkStatus();
  });
  ExpectUndisturbedResult({&a, &b});
  EXPECT_EQ(b.attempts(), kSteps + 4);
}

TEST(StepTest, FiveVetoesInARowFailTheJobAndNameTheCause) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Trainer a(job.OptionsFor(0));
  Trainer b(job.OptionsFor(1), [](Trainer& /*self*/, Step& step) {
    step.Veto("the disk is on fire");
    return absl::OkStatus();
  });
  const auto failed = StatusIs(StatusCode::kAborted, HasSubstr("rank 1: the disk is on fire"));
  EXPECT_THAT(a.Wait(), failed);
  EXPECT_THAT(b.Wait(), failed);
  EXPECT_EQ(b.attempts(), 5);
}

TEST(StepTest, MembersThatKeepDisagreeingFailTheJobWithBothCalls) {
  TestJob job(TestJob::WithLongTimeouts(2));
  const auto reduce = [](Trainer& /*self*/, Step& step) {
    std::vector<float> values(step.member_index() == 0 ? 409'600 : 409'598);
    step.Allreduce(values);
    EXPECT_FALSE(step.Commit());
    return absl::OkStatus();
  };
  Trainer a(job.OptionsFor(0), reduce);
  Trainer b(job.OptionsFor(1), reduce);
  const auto failed =
      StatusIs(StatusCode::kAborted,
               AllOf(HasSubstr("out of step"), HasSubstr("409600"), HasSubstr("409598")));
  EXPECT_THAT(a.Wait(), failed);
  EXPECT_THAT(b.Wait(), failed);
}

TEST(StepTest, OneMembersSkipIsEveryMembersWhetherOrNotItReduced) {
  for (const bool reduces : {true, false}) {
    TestJob job(TestJob::WithLongTimeouts(2));
    Trainer a(job.OptionsFor(0));
    Trainer b(job.OptionsFor(1), [reduces](Trainer& self, Step& step) {
      if (step.number() != 3) return Trainer::Train(self, step);
      if (reduces) self.model().Reduce(step);
      step.Skip();
      return absl::OkStatus();
    });
    for (Trainer* trainer : {&a, &b}) {
      EXPECT_OK(trainer->Wait());
      EXPECT_EQ(trainer->model().Digest(), ToyModel::DigestAfter(kSteps, /*skipped=*/3));
    }
    EXPECT_EQ(b.attempts(), kSteps);
  }
}

TEST(StepTest, ASkipBeforeTheReductionsCountsWithBuffersToo) {
  TestJob job(TestJob::WithLongTimeouts(2));
  std::array<std::array<float, 1>, 2> statistics = {};
  const auto with_buffers = [&](int rank) {
    Replica::Options options = job.OptionsFor(rank);
    options.buffers = {{"statistics", statistics[rank]}};
    return options;
  };
  Trainer a(with_buffers(0));
  Trainer b(with_buffers(1), [](Trainer& self, Step& step) {
    if (step.number() != 3) return Trainer::Train(self, step);
    step.Skip();
    return absl::OkStatus();
  });
  EXPECT_OK(a.Wait());
  EXPECT_EQ(a.model().Digest(), ToyModel::DigestAfter(kSteps, /*skipped=*/3));
}

TEST(StepTest, ASkipThatOnlyFollowsFromAFailedReductionDropsNoStep) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Trainer wary(job.OptionsFor(0), [](Trainer& self, Step& step) {
    std::array<std::int64_t, 1> count = {1};
    step.Allreduce(count);
    if (count[0] == step.members()) return Trainer::Train(self, step);
    step.Skip();
    return absl::OkStatus();
  });
  Trainer dying(job.OptionsFor(1),
                [](Trainer& /*self*/, Step& /*step*/) { return absl::InternalError("a crash"); });
  ExpectUndisturbedResult({&wary});
}

TEST(StepTest, AnExceptionBetweenCommitAndUpdateGivesTheStateUp) {
  ASSERT_OK_AND_ASSIGN(Replica replica, Replica::Create({}));
  const auto throwing = [](Step& step) -> absl::Status {
    EXPECT_TRUE(step.Commit());
    throw std::runtime_error("out of memory");
  };
  EXPECT_THROW(replica.Run(1, throwing).IgnoreError(), std::runtime_error);
  EXPECT_THAT(replica.Next(1), StatusIs(StatusCode::kAborted, HasSubstr("exception")));
}

TEST(StepTest, ALeaverWithNoHeirIsToldThatItMayHaveTheOnlyCopy) {
  ASSERT_OK_AND_ASSIGN(Replica replica, Replica::Create({}));
  ASSERT_OK(replica.Next(kSteps));
  EXPECT_EQ(replica.Leave().value(), Replica::Handover::kNotKnown);
}

TEST(StepTest, AMemberWhoseStateDriftsIsFoundAndHealed) {
  TestJob job(TestJob::WithLongTimeouts(3));
  Trainer drifting(job.OptionsFor(0), [](Trainer& self, Step& step) {
    if (self.attempts() == 4) self.model().weights().back() ^= 1;
    return Trainer::Train(self, step);
  });
  Trainer b(job.OptionsFor(1));
  Trainer c(job.OptionsFor(2));
  ExpectUndisturbedResult({&drifting, &b, &c});
  EXPECT_EQ(job.Events<event::Healed>().back().replica, ReplicaId{0});
}

TEST(StepTest, AStateOfAnotherShapeIsRefusedAndTheOthersGoOn) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Trainer a(job.OptionsFor(0));
  Trainer other(job.OptionsFor(1), Trainer::Train, /*size=*/999);
  EXPECT_THAT(other.Wait(), StatusIs(StatusCode::kFailedPrecondition,
                                     AllOf(HasSubstr("i64[999]"), HasSubstr("i64[1000]"))));
  ExpectUndisturbedResult({&a});
}

TEST(StepTest, AnErrorBetweenCommitAndUpdateNeverSpreadsThatState) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Trainer failing(job.OptionsFor(0), [](Trainer& self, Step& step) {
    if (step.number() < 3) return Trainer::Train(self, step);
    self.model().Reduce(step);
    EXPECT_TRUE(step.Commit());
    return absl::InternalError("the optimizer broke");
  });
  Trainer b(job.OptionsFor(1));
  EXPECT_THAT(failing.Wait(), StatusIs(StatusCode::kInternal, "the optimizer broke"));
  ExpectUndisturbedResult({&b});
}

TEST(StepTest, TheLastHolderHandsItsStateOverWhenItLeaves) {
  TestJob job(TestJob::WithLongTimeouts(1));
  ToyModel model(0);
  ASSERT_OK_AND_ASSIGN(Replica leaver, Replica::Create(model.state(), job.OptionsFor(0)));
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK_AND_ASSIGN(Step* const step, leaver.Next(kSteps));
    model.Reduce(*step);
    ASSERT_TRUE(model.CommitAndApply(*step));
  }
  Trainer heir(job.OptionsFor(1));
  ASSERT_TRUE(job.AwaitActivity(1, "following"));

  EXPECT_EQ(leaver.Leave().value(), Replica::Handover::kDone);

  ExpectUndisturbedResult({&heir});
  EXPECT_EQ(heir.attempts(), kSteps - 3);
  EXPECT_THAT(leaver.Next(kSteps), StatusIs(StatusCode::kFailedPrecondition, HasSubstr("left")));
}

TEST(StepTest, AMemberThatHangsInItsOwnCodeIsEvictedAfterTheStepTimeout) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.heartbeat_timeout = absl::Seconds(5);
  options.step_timeout = absl::Seconds(1);
  TestJob job(options);
  std::atomic<bool> open = false;
  Trainer a(job.OptionsFor(0));
  Trainer hanging(job.OptionsFor(1), Trainer::PauseAt(5, open));

  ExpectUndisturbedResult({&a});
  open = true;

  EXPECT_TRUE(IsJobFinished(hanging.Wait()));
  ASSERT_THAT(job.Events<event::Evicted>(), SizeIs(1));
  EXPECT_THAT(Describe(job.Events<event::Evicted>()[0]),
              HasSubstr("rank 1 is evicted: it made no progress"));
}

TEST(StepTest, MisuseOfAStepIsAnErrorThatNamesIt) {
  const auto result_of = [](const std::function<void(Step&)>& misuse) {
    return Trainer({},
                   [&](Trainer& /*self*/, Step& step) {
                     misuse(step);
                     return absl::OkStatus();
                   })
        .Wait();
  };
  EXPECT_THAT(result_of([](Step& /*step*/) {}),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("step 0 was not ended")));
  EXPECT_THAT(result_of([](Step& step) {
                step.Skip();
                EXPECT_FALSE(step.Commit());
              }),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("Commit() was called after")));
  EXPECT_THAT(result_of([](Step& step) {
                std::array<bool, 1> bytes = {};
                step.Allreduce(bytes);
                EXPECT_FALSE(step.Commit());
              }),
              StatusIs(StatusCode::kAborted, HasSubstr("bool")));
}

TEST(StepTest, BadOptionsAreNamed) {
  const auto refused = [](const char* name) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(name));
  };
  EXPECT_THAT(Replica::Create({}, {.initial_step = -1}), refused("initial_step"));
  EXPECT_THAT(Replica::Create({}, {.checkpoint_every = 0}), refused("checkpoint_every"));
  EXPECT_THAT(Replica::Create({}, {.quorum_timeout = absl::ZeroDuration()}),
              refused("quorum_timeout"));
  EXPECT_THAT(Replica::Create({}, {.initial_step = 9})->Next(8), refused("number of steps"));
}

}  // namespace
}  // namespace muster::test
