#include "training.h"

#include <csignal>
#include <string>
#include <vector>

namespace muster::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

TEST_F(TrainingTest, LogsAKillAndItsRecoveryInOneLine) {
  Process job = Start("-n 3 --heartbeat-timeout 10m");
  kill(AwaitPid(job, "rank 1 pid"), SIGKILL);
  EXPECT_THAT(job.AwaitErr("recovered in").value_or(job.err()),
              ContainsRegex("rank 1 was killed by SIGKILL at step [0-9]+ and recovered in .*s: "
                            "survivors resumed after .*s; restart .*s, start-up .*s, quorum .*s, "
                            "healed 8 B from ranks? .* in .*s, first commit .*s$"));
  ExpectAllFinish(job, 3);
  EXPECT_THAT(Lines(job.err()).back(),
              ContainsRegex("the job finished 3000 steps in .*, with 1 failure and 1 heal"));
}

TEST_F(TrainingTest, ReplacesAStoppedWorker) {
  Process job = Start("-n 2 --heartbeat-timeout 2s");
  kill(AwaitPid(job, "rank 0 pid"), SIGSTOP);
  EXPECT_THAT(job.AwaitErr("recovered in").value_or(job.err()),
              ContainsRegex("rank 0 was stopped .*: detected after "));
  ExpectAllFinish(job, 2);
}

TEST_F(TrainingTest, ReplacesAWorkerThatHangsInAStep) {
  Process job = Start("-n 2 --heartbeat-timeout 2s --step-timeout 1s");
  ASSERT_TRUE(job.AwaitOut("members 2"));
  WriteFile(dir_ / "hang", "");
  EXPECT_THAT(job.AwaitErr("recovered in").value_or(job.err()),
              HasSubstr("hung (made no progress for 1s)"));
  ExpectAllFinish(job, 2);
}

TEST_F(TrainingTest, SuspendingTheWholeJobKillsNobody) {
  Process job = Start("-n 2 --heartbeat-timeout 2s");
  const std::vector<pid_t> pids = {AwaitPid(job), AwaitPid(job), job.pid()};
  job.Signal(SIGTSTP);
  for (const pid_t pid : pids) ASSERT_TRUE(ReachesState(pid, 'T'));
  absl::SleepFor(absl::Seconds(3));  // The pause itself is under test.
  job.Signal(SIGCONT);
  ExpectAllFinish(job, 2);
  EXPECT_THAT(job.err(), HasSubstr("with 0 failures"));
}

TEST_F(TrainingTest, FinishesUnderADrillWithATinyInterval) {
  Process job = Start("-n 3 --max-restarts 0 --drill kill --drill-interval 1ms");
  for (int recovery = 0; recovery < 6; ++recovery) ASSERT_TRUE(job.AwaitErr("healed")) << job.err();
  Hurry();
  EXPECT_EQ(job.Wait(), 0) << job.err();
  EXPECT_THAT(job.out(), HasSubstr("done 36000"));
  EXPECT_THAT(job.err(), Not(HasSubstr("rollback")));
}

TEST_F(TrainingTest, WithoutCheckpointsALatecomersErrorIsNoFailure) {
  Process job = Start("-n 2 --checkpoint-dir none --join-timeout 100ms --max-restarts 1", R"(
    await() { until [ -e "$DIR/$1" ]; do sleep 0.01; done; }
    if [ $MUSTER_RANK = 0 ]; then $TRAIN; touch "$DIR/finished"; await refused; exit 0; fi
    mkdir "$DIR/once" && exec $TRAIN
    echo restarted
    await finished; $TRAIN; status=$?; echo status $status; touch "$DIR/refused"; exit $status)");
  kill(AwaitPid(job, "rank 1 pid"), SIGKILL);
  ASSERT_TRUE(job.AwaitOut("restarted")) << job.err();
  ExpectAllFinish(job, 1);
  EXPECT_THAT(Lines(job.out()), Contains("status 1").Times(1));
}

TEST_F(TrainingTest, AWorkerThatFailsToSaveItsResultFailsTheJob) {
  Hurry();
  Process job = Start("-n 2", R"($TRAIN; [ $MUSTER_RANK = 0 ] || { echo disk full; exit 4; })");
  EXPECT_EQ(job.Wait(), 1);
  EXPECT_THAT(job.err(),
              HasSubstr("rank 1 exited with status 4 and has failed twice after its last step"));
  EXPECT_THAT(job.err(), HasSubstr("| disk full"));
}

TEST_F(TrainingTest, ReportsTheCoordinatorsReasonWhenTheJobFails) {
  Hurry();
  Process job = Start("-n 2", "VETO=1 exec $TRAIN");
  EXPECT_EQ(job.Wait(), 1);
  EXPECT_THAT(Lines(job.err()), Contains(ContainsRegex("muster error: .*bad batch.*status 1")));
}

}  // namespace
}  // namespace muster::test
