#include "protocol/status/recovery_tracker.h"

#include <gmock/gmock.h>

#include "protocol/status/report.h"

namespace muster::status {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

absl::Time At(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

// Two members have trained for 10 s, at a step per second.
class RecoveryTrackerTest : public testing::Test {
 protected:
  RecoveryTrackerTest() {
    Form(0, 1, {ReplicaId{0}, ReplicaId{1}});
    Commit(0, 0, 1);
    for (int step = 0; step <= 10; ++step) tracker_.NoteStep(At(step), step);
  }

  void Form(double time, std::uint64_t quorum, const std::vector<ReplicaId>& members) {
    tracker_.Note(At(time), event::QuorumFormed{.quorum = QuorumId{quorum}, .members = members});
  }

  std::optional<Recovery> Commit(double time, int rank, std::uint64_t quorum) {
    return tracker_.Note(At(time), event::Committed{ReplicaId{rank}, {}, QuorumId{quorum}});
  }

  RecoveryTracker tracker_;
};

TEST_F(RecoveryTrackerTest, ARecoveryHasItsPhasesAndCostsTheTimeWithoutSteps) {
  tracker_.Note(At(15), event::Evicted{ReplicaId{1}, {}, "fell silent", absl::Seconds(5)});
  Form(15, 2, {ReplicaId{0}});
  EXPECT_FALSE(Commit(16, 0, 2));
  tracker_.Note(At(18), event::Connected{ReplicaId{1}, {}});
  Form(19, 3, {ReplicaId{0}, ReplicaId{1}});
  tracker_.Note(At(21), event::Healed{ReplicaId{1}, 8, {ReplicaId{0}}});
  EXPECT_FALSE(tracker_.Read(At(21)).recoveries.at(0).done());

  const Recovery recovery = Commit(22, 1, 3).value();
  EXPECT_THAT(recovery.phases, ElementsAre(absl::Seconds(5), absl::Seconds(3), absl::Seconds(1),
                                           absl::Seconds(2), absl::Seconds(1)));
  EXPECT_EQ(recovery.survivors_resumed, absl::Seconds(6));
  const Progress progress = tracker_.Read(At(28));
  EXPECT_EQ(progress.lost, absl::Seconds(5 + 2));
  EXPECT_EQ(progress.goodput(), 0.75);
  EXPECT_EQ(progress.totals.failures, 1);
}

TEST_F(RecoveryTrackerTest, AMemberThatLeavesHasNotFailed) {
  tracker_.Note(At(10), event::Left{ReplicaId{1}, {}});
  Form(10, 2, {ReplicaId{0}});
  Commit(11, 0, 2);
  const Progress progress = tracker_.Read(At(11));
  EXPECT_THAT(progress.recoveries, IsEmpty());
  EXPECT_EQ(progress.goodput(), 1);
}

TEST_F(RecoveryTrackerTest, AMemberThatLeftAndCameBackHasNotRecovered) {
  tracker_.Note(At(10), event::Left{ReplicaId{1}, {}});
  Form(10, 2, {ReplicaId{0}});
  tracker_.Note(At(12), event::Connected{ReplicaId{1}, {}});
  Form(13, 3, {ReplicaId{0}, ReplicaId{1}});
  EXPECT_FALSE(Commit(14, 1, 3));
  EXPECT_EQ(tracker_.Read(At(14)).totals.failures, 0);
}

TEST_F(RecoveryTrackerTest, ASupervisorsLateNewsKeepsWhenTheSurvivorsResumed) {
  Form(13, 2, {ReplicaId{0}});
  Commit(14, 0, 2);
  tracker_.NoteFailure(ReplicaId{1}, At(10), At(15));
  const Timeline& timeline = tracker_.TimelineOf(ReplicaId{1});
  EXPECT_EQ(timeline.phases[Recovery::kDetection], absl::Seconds(5));
  EXPECT_EQ(timeline.survivors_resumed, absl::Seconds(4));
}

TEST_F(RecoveryTrackerTest, WithNoSurvivorsNoneResume) {
  for (const int rank : {0, 1}) tracker_.Note(At(12), event::Connected{ReplicaId{rank}, {}});
  Form(13, 2, {ReplicaId{0}, ReplicaId{1}});
  EXPECT_EQ(Commit(14, 0, 2).value().survivors_resumed, std::nullopt);
}

TEST_F(RecoveryTrackerTest, StepsThatAreRolledBackAreLost) {
  tracker_.Note(At(10), event::RolledBack{10, 6});
  EXPECT_EQ(tracker_.Read(At(10)).lost, absl::Seconds(4));
}

TEST_F(RecoveryTrackerTest, TheRateFallsOnlyOnceAStepIsOverdue) {
  EXPECT_EQ(tracker_.Read(At(11.5)).steps_per_second, 1);
  EXPECT_EQ(tracker_.Read(At(17)).steps_per_second, 0.5);
  EXPECT_EQ(tracker_.Read(At(60)).steps_per_second, 0);
}

TEST_F(RecoveryTrackerTest, ItKeepsOnlyTheLatest) {
  for (int i = 11; i < 2000; ++i) {
    tracker_.Note(At(i), event::Connected{ReplicaId{1}, {}});
    Form(i, i, {ReplicaId{0}, ReplicaId{1}});
    Commit(i, 1, i);
    tracker_.NoteStep(At(i), i);
  }
  const Progress progress = tracker_.Read(At(2000));
  EXPECT_EQ(progress.totals.recoveries, 1989);
  EXPECT_EQ(progress.timeline.size(), RecoveryTracker::kMostEntries);
  EXPECT_EQ(progress.recoveries.size(), RecoveryTracker::kMostRecoveries);
  EXPECT_EQ(progress.samples.size(), RecoveryTracker::kMostSamples);
  EXPECT_EQ(progress.samples.back().step, 1999);
}

std::vector<int> StragglersOf(const std::vector<int>& milliseconds) {
  JobStatus job;
  for (const int time : milliseconds) {
    job.replicas.push_back({.replica = ReplicaId(job.replicas.size()),
                            .activity = Activity::kTraining,
                            .connected = true,
                            .in_quorum = true,
                            .own_time = absl::Milliseconds(time)});
  }
  std::vector<int> ranks;
  for (const Straggler& straggler : Stragglers(job)) ranks.push_back(Raw(straggler.replica));
  return ranks;
}

TEST(StragglerTest, IsHalfAsSlowAgainAsTheMedianAndNotByMereJitter) {
  EXPECT_THAT(StragglersOf({100, 150, 90, 149, 400, 100, 100}), ElementsAre(4, 1));
  EXPECT_THAT(StragglersOf({100, 200}), ElementsAre(1));
  EXPECT_THAT(StragglersOf({1, 1, 4}), IsEmpty());
  EXPECT_THAT(StragglersOf({}), IsEmpty());
}

}  // namespace
}  // namespace muster::status
