#include "base/failure_detector.h"

#include <gtest/gtest.h>

namespace muster {
namespace {

absl::Time At(int seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

TEST(FailureDetectorTest, GivesAPeerItsTimeoutWhileThisProcessRuns) {
  FailureDetector detector(absl::Seconds(8));
  for (absl::Time now = At(100); now < At(120); now += 2 * detector.check_interval()) {
    EXPECT_EQ(detector.NoteRunning(now), absl::ZeroDuration());
  }
  EXPECT_EQ(detector.Deadline(At(99)), At(107));
}

TEST(FailureDetectorTest, CountsSilenceFromTheEndOfItsOwnPause) {
  FailureDetector detector(absl::Seconds(8));
  detector.NoteRunning(At(0));

  EXPECT_EQ(detector.NoteRunning(At(60)), absl::Seconds(60));

  EXPECT_EQ(detector.Deadline(At(0)), At(68));
  EXPECT_EQ(detector.Deadline(At(61)), At(69));
}

TEST(FailureDetectorTest, NeverGivesUpWithoutATimeout) {
  FailureDetector detector(absl::InfiniteDuration());
  detector.NoteRunning(At(0));
  EXPECT_EQ(detector.NoteRunning(At(60)), absl::ZeroDuration());
  EXPECT_EQ(detector.Deadline(At(0)), absl::InfiniteFuture());
}

}  // namespace
}  // namespace muster
