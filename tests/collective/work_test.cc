#include "muster/work.h"

#include <unistd.h>

#include <new>
#include <optional>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "muster/communicator.h"
#include "muster/interrupt.h"
#include "support/wait.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::HasSubstr;

class WorkTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, WorkTest, AllLinks(), LinksName);

TEST_P(WorkTest, BucketsAreReducedInOrderAndABlockingCallComesAfterThem) {
  World world = Connected(3, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    std::vector<std::vector<float>> buckets;
    std::vector<Work> works;
    for (int i = 0; i < 20; ++i) {
      buckets.emplace_back(1 + (i * 9'000), static_cast<float>(comm.rank() + i));
      works.push_back(comm.AllreduceAsync(buckets.back(), {.op = ReduceOp::kAverage}));
    }
    MUSTER_RETURN_IF_ERROR(comm.Barrier());
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(buckets[i].back(), 1 + i);
      MUSTER_RETURN_IF_ERROR(works[i].Wait());
    }
    return absl::OkStatus();
  }));
}

TEST_P(WorkTest, ProgressNeedsNoCallByTheRankThatStartedIt) {
  World world = Connected(2, GetParam());
  std::vector<float> values(2'000'000, 1);
  const Work work = world.communicator(0).AllreduceAsync(values);
  EXPECT_FALSE(work.done());
  EXPECT_FALSE(work.WaitFor(absl::Milliseconds(1)));
  EXPECT_OK(SumOnes(world.communicator(1), values.size()));
  EXPECT_TRUE(work.WaitFor(absl::InfiniteDuration()));
  EXPECT_EQ(values.back(), 2);
}

TEST_P(WorkTest, AnAbortFailsRunningAndQueuedWork) {
  World world = Connected(2, GetParam());
  std::vector<float> values(10);
  const Work running = world.communicator(0).AllreduceAsync(values);
  const Work queued = world.communicator(0).AllreduceAsync(values);
  Pending waiting([&queued] { return queued.Wait(); });
  waiting.AwaitSleep();
  world.communicator(0).Abort(absl::AbortedError("enough"));
  EXPECT_THAT((std::vector{running.Wait(), waiting.Get()}), Each(absl::AbortedError("enough")));
}

TEST_P(WorkTest, DestroyingTheCommunicatorAbortsOnlyUnfinishedWork) {
  World world = Connected(2, GetParam());
  std::vector<float> values(10, 1);
  const Work finished = world.communicator(0).AllreduceAsync(values);
  ASSERT_OK(SumOnes(world.communicator(1), 10));
  ASSERT_OK(finished.Wait());
  const Work unfinished = world.communicator(0).AllreduceAsync(values);
  world.Destroy(0);
  EXPECT_OK(finished.Wait());
  EXPECT_THAT(unfinished.Wait(), StatusIs(StatusCode::kCancelled, HasSubstr("was closed")));
}

TEST(WorkThreadTest, OnlyWorkRunsOnAnotherThreadWhichSleepsWhenThereIsNone) {
  World world = Connected(1, Links::kShm);
  pid_t async_queue = 0;
  ASSERT_OK(world.communicator(0)
                .Async([&async_queue](Communicator& self) {
                  async_queue = gettid();
                  // Work within Work does not wait for itself.
                  return self.Async([](Communicator& inner) { return inner.Barrier(); }).Wait();
                })
                .Wait());
  EXPECT_NE(async_queue, gettid());
  EXPECT_TRUE(Eventually([async_queue] { return IsAsleep(async_queue); }));

  World pair = Connected(2, Links::kShm);
  const InterruptScope on_this_thread([] { return true; });
  EXPECT_TRUE(IsInterrupted(pair.communicator(0).Barrier()));
}

TEST(WorkThreadTest, AnInterruptedWaitAbortsTheCommunicatorBeforeItReturns) {
  World world = Connected(2, Links::kShm);
  std::vector<float> values(10);
  const Work work = world.communicator(0).AllreduceAsync(values);
  const InterruptScope scope([] { return true; });
  EXPECT_FALSE(work.WaitFor(absl::InfiniteDuration()));
  EXPECT_FALSE(work.done());
  EXPECT_TRUE(IsInterrupted(work.Wait()));
  EXPECT_TRUE(work.done());
}

TEST(WorkThreadTest, DroppingAHandleWaitsAndMovingTheCommunicatorDoesNot) {
  World world = Connected(2, Links::kShm);
  std::vector<float> values(10, 1);
  std::optional<Work> work = world.communicator(0).AllreduceAsync(values);
  const Communicator moved = std::move(world.communicator(0));
  Pending dropping([&] {
    work.reset();
    return values.back() == 2 ? absl::OkStatus() : absl::InternalError("it did not wait");
  });
  dropping.AwaitSleep();
  EXPECT_OK(SumOnes(world.communicator(1), 10));
  EXPECT_OK(dropping.Get());
}

TEST_P(WorkTest, AnExceptionInWorkFailsEveryRankAndNotTheProcess) {
  World world = Connected(2, GetParam());
  const Work work =
      world.communicator(0).Async([](Communicator&) -> absl::Status { throw std::bad_alloc(); });
  EXPECT_THAT(work.Wait(), StatusIs(StatusCode::kResourceExhausted, HasSubstr("out of memory")));
  EXPECT_THAT(world.communicator(1).Barrier(), Blames(0));
}

}  // namespace
}  // namespace muster::test
