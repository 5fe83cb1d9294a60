#include "base/wait.h"

#include <poll.h>

#include <array>
#include <memory>

#include <gmock/gmock.h>

#include "base/time.h"
#include "muster/cancellation.h"
#include "muster/interrupt.h"
#include "support/status.h"

namespace muster {
namespace {

class WaitTest : public testing::Test {
 protected:
  // A cancellation's descriptor turns readable when it is cancelled.
  const std::shared_ptr<Cancellation> first_ = Cancellation::Create().value();
  const std::shared_ptr<Cancellation> second_ = Cancellation::Create().value();
  std::array<pollfd, 2> entries_ = {{{first_->fd(), POLLIN, 0}, {second_->fd(), POLLIN, 0}}};
};

TEST_F(WaitTest, MarksTheEntriesThatAreReadyEvenAfterTheDeadline) {
  second_->Cancel(absl::CancelledError());
  for (const absl::Time deadline : {absl::InfiniteFuture(), absl::InfinitePast()}) {
    entries_[1].revents = 0;
    EXPECT_TRUE(WaitReady(entries_, deadline).value());
    EXPECT_EQ(entries_[0].revents, 0);
    EXPECT_EQ(entries_[1].revents, POLLIN);
    EXPECT_TRUE(WaitReadyUninterruptibly(entries_, deadline));
  }
  EXPECT_FALSE(IsReady(entries_[0]));
  EXPECT_TRUE(IsReady(entries_[1]));
}

TEST_F(WaitTest, LastsUntilTheDeadlineAlthoughItWakesToAskForInterrupts) {
  const InterruptScope scope([] { return false; });
  const absl::Time deadline = MonotonicNow() + absl::Milliseconds(120);
  EXPECT_FALSE(WaitReady(entries_, deadline).value());
  EXPECT_GE(MonotonicNow(), deadline);
}

TEST_F(WaitTest, ACancellationGivesItsReasonAheadOfAReadyEntry) {
  const std::shared_ptr<Cancellation> cancellation = Cancellation::Create().value();
  cancellation->Cancel(absl::AbortedError("over"));
  first_->Cancel(absl::CancelledError());
  EXPECT_EQ(WaitReady(entries_, absl::InfiniteFuture(), cancellation.get()).status(),
            absl::AbortedError("over"));
}

TEST_F(WaitTest, AnInterruptEndsOnlyTheWaitThatAllowsIt) {
  const InterruptScope scope([] { return true; });
  EXPECT_TRUE(IsInterrupted(WaitReady(entries_, absl::InfiniteFuture()).status()));
  const absl::Time deadline = MonotonicNow() + absl::Milliseconds(60);
  EXPECT_FALSE(WaitReadyUninterruptibly(entries_, deadline));
  EXPECT_GE(MonotonicNow(), deadline);
}

TEST(BackoffTest, DoublesUpToTheLongestPauseUntilItIsReset) {
  Backoff backoff(absl::Seconds(1), absl::Seconds(5));
  for (const int seconds : {1, 2, 4, 5, 5}) EXPECT_EQ(backoff.Next(), absl::Seconds(seconds));
  backoff.Reset();
  EXPECT_EQ(backoff.Next(), absl::Seconds(1));
}

TEST(BackoffTest, JitterTakesAwayAtMostHalfOfAPause) {
  Backoff backoff(absl::Seconds(2), absl::Seconds(2));
  for (int i = 0; i < 100; ++i) {
    EXPECT_THAT(backoff.NextWithJitter(),
                testing::AllOf(testing::Ge(absl::Seconds(1)), testing::Le(absl::Seconds(2))));
  }
}

}  // namespace
}  // namespace muster
