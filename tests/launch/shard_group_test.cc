// The supervisor's policy for replicas of several ranks.

#include <csignal>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "fake_job.h"

namespace muster::launch {
namespace {

using absl::Seconds;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

Exit Crash(const std::string& words = "") { return {.status = 1, .last_output = {words}}; }
Exit Killed() { return {.signal = SIGKILL}; }

TEST(ShardGroupTest, KillsTheSiblingsAtOnceAndConfirmsOnlyWhenAllHaveGone) {
  FakeJob job(6, {.ranks_per_replica = 3});
  job.End(4, Crash());
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 3", "SIGKILL 5"));
  job.End(3, Killed());
  job.Advance(Seconds(60));
  EXPECT_THAT(job.Take(), IsEmpty());
  job.End(5, Killed());
  EXPECT_THAT(job.Take(), ElementsAre("confirm 3 restart", "start 3", "start 4", "start 5"));
  EXPECT_THAT(job.warnings, ElementsAre(StartsWith("rank 4 exited with status 1 and")));
}

TEST(ShardGroupTest, ACleanExitEndsNoSibling) {
  FakeJob job(4, {.ranks_per_replica = 2});
  job.End(0, {});
  job.End(3, {});
  job.Advance(Seconds(60));
  EXPECT_THAT(job.Take(), IsEmpty());
  job.End(1, {});
  job.End(2, Crash());
  EXPECT_THAT(job.Take(),
              ElementsAre("confirm 0 final", "confirm 2 restart", "start 2", "start 3"));
}

// The last lines of the log of a job whose rank 0 is seen to exit first, and then its rank 1.
std::vector<std::string> RootCauseAfter(const Exit& first, const Exit& second,
                                        std::set<int> dying) {
  FakeJob job(2, {.max_restarts = 0, .ranks_per_replica = 2});
  job.dying = std::move(dying);
  job.End(0, first);
  job.End(1, second);
  EXPECT_EQ(job.Finish(), 1);
  return {job.log.begin() + 1, job.log.end() - 1};
}

TEST(ShardGroupTest, BlamesARankThatWasDyingWhenItsSiblingFailed) {
  const Exit killed = {.signal = SIGKILL, .last_output = {"allocating"}};
  EXPECT_THAT(RootCauseAfter(Crash("peer closed"), killed, {1}),
              ElementsAre(StartsWith("rank 1 was killed by SIGKILL and"), "  | allocating"));
  EXPECT_THAT(RootCauseAfter(Crash("bad batch"), killed, {}),
              ElementsAre(StartsWith("rank 0 exited with status 1 and"), "  | bad batch"));
  EXPECT_THAT(RootCauseAfter({.signal = SIGABRT}, {.signal = SIGSEGV}, {}),
              ElementsAre(StartsWith("rank 1 was killed by SIGSEGV")));
  EXPECT_THAT(RootCauseAfter(Crash(), {.status = 128 + SIGKILL}, {1}),
              ElementsAre(StartsWith("rank 1 exited with status 137")));
  EXPECT_THAT(RootCauseAfter({.status = 7}, {.signal = SIGABRT}, {1}),
              ElementsAre(StartsWith("rank 0 exited with status 7")));
}

TEST(ShardGroupTest, KillsAllForOneThatStaysStoppedAndNamesIt) {
  FakeJob job(4, {.max_restarts = 0, .ranks_per_replica = 2});
  job.Train({0, 2});
  job.Stop(3);
  job.Advance(Seconds(5));
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 2", "SIGKILL 3"));
  job.End(2, Killed());
  job.End(3, Killed());
  job.Finish();
  EXPECT_THAT(job.log, Contains(StartsWith("rank 3 was stopped")).Times(2));
}

TEST(ShardGroupTest, BlamesAStoppedRankThatItsSiblingGaveUpOn) {
  FakeJob job(4, {.ranks_per_replica = 2});
  job.Train({0, 2});
  job.Stop(2);
  job.Advance(Seconds(3));
  job.End(3, Crash());
  job.End(2, Killed());
  job.Train({0, 2});
  EXPECT_THAT(job.warnings, ElementsAre(testing::ContainsRegex(
                                "^rank 2 was stopped .* recovered in 3s: detected after 3s")));
}

TEST(ShardGroupTest, ARankThatCannotStartTakesTheOthersWithIt) {
  FakeJob job(3, {.ranks_per_replica = 3});
  job.start_error = absl::ResourceExhaustedError("no memory");
  job.first_that_cannot_start = 1;
  for (const int rank : {0, 1}) job.End(rank, Crash());
  job.Take();
  job.End(2, Killed());
  EXPECT_THAT(job.Take(), ElementsAre("confirm 0 restart", "start 0", "SIGKILL 0"));
  job.start_error = absl::OkStatus();
  job.End(0, Killed());
  job.Advance(Seconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("confirm 0 restart", "start 0", "start 1", "start 2"));
  EXPECT_THAT(job.warnings, Contains(HasSubstr("rank 1 did not start (no memory)")));
}

TEST(ShardGroupTest, SiblingsHaveTheGracePeriodToSaveTheirShardsAtTheEnd) {
  FakeJob finished(2, {.ranks_per_replica = 2});
  finished.Train({0});
  finished.FinishWith({0});
  FakeJob interrupted(2, {.ranks_per_replica = 2});
  interrupted.supervisor.Interrupt(SIGTERM, SIGTERM);
  for (FakeJob* job : {&finished, &interrupted}) {
    job->Take();
    job->End(0, {.signal = SIGTERM});
    job->Advance(Seconds(9));
    EXPECT_THAT(job->Take(), IsEmpty());
    job->Advance(Seconds(1));
    EXPECT_THAT(job->Take(), Contains("SIGKILL 1"));
  }
}

TEST(ShardGroupTest, ADrillHitsOneSeededRankOfAReplica) {
  FakeJob job(4, {.max_restarts = 0,
                  .ranks_per_replica = 2,
                  .drill = {.kind = DrillKind::kKill, .interval = Seconds(5), .seed = 7}});
  std::mt19937_64 reference(7);
  for (int strike = 0; strike < 8; ++strike) {
    const int victim = static_cast<int>(reference() % 4);
    job.Train({0, 2});
    job.Take();
    job.Advance(Seconds(5));
    ASSERT_THAT(job.Take(), ElementsAre(absl::StrCat("SIGKILL ", victim)));
    job.End(victim ^ 1, Crash());
    job.End(victim, Killed());
    job.Train({0, 2});
    EXPECT_THAT(job.warnings.back(), StartsWith(absl::StrCat("rank ", victim, " was killed by")));
  }
}

}  // namespace
}  // namespace muster::launch
