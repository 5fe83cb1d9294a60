#include <csignal>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "fake_job.h"

namespace muster::launch {
namespace {

using absl::Hours;
using absl::Milliseconds;
using absl::Seconds;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Exit Crash() { return {.status = 3, .last_output = {"out of luck"}}; }
Exit Killed() { return {.signal = SIGKILL}; }

RunOptions WithDrill(DrillKind kind, absl::Duration interval, std::uint64_t seed = 1) {
  return {.drill = {.kind = kind, .interval = interval, .seed = seed}};
}

// Lets time pass until the drill strikes, and returns the victim; -1 if it does not.
int NextVictim(FakeJob& job, absl::Duration limit = Seconds(60)) {
  job.Take();
  for (const absl::Time end = job.Now() + limit; job.Now() < end;) {
    job.Advance(Milliseconds(1));
    if (const auto actions = job.Take(); !actions.empty()) return actions.front().back() - '0';
  }
  return -1;
}

TEST(RestartPolicyTest, BacksOffToACapAndStartsOverAfterACommit) {
  RestartPolicy policy(100);
  for (const int milliseconds : {0, 100, 200, 400, 800, 1600, 3200, 5000, 5000}) {
    EXPECT_EQ(policy.OnFailure().value(), Milliseconds(milliseconds));
  }
  policy.OnCommit();
  EXPECT_EQ(policy.OnFailure().value(), absl::ZeroDuration());
  EXPECT_EQ(policy.OnFailure().value(), Milliseconds(100));
}

TEST(RestartPolicyTest, GivesUpOnlyAfterFiveStartsInARowThatCommitNothing) {
  RestartPolicy policy(std::nullopt);
  for (int round = 0; round < 20; ++round) {
    policy.OnCommit();
    ASSERT_TRUE(policy.OnFailure().ok());
    for (int fruitless = 1; fruitless < 5; ++fruitless) ASSERT_TRUE(policy.OnFailure().ok());
  }
  EXPECT_FALSE(policy.OnFailure().ok());
}

TEST(RestartPolicyTest, MaxRestartsCountsAcrossCommits) {
  RestartPolicy policy(1);
  EXPECT_TRUE(policy.OnFailure().ok());
  policy.OnCommit();
  EXPECT_FALSE(policy.OnFailure().ok());
}

TEST(SupervisorTest, ConfirmsEveryExitAndRestartsOnlyFailures) {
  FakeJob job(2);
  job.End(0, {});
  job.End(1, Crash());
  EXPECT_THAT(job.Take(), ElementsAre("confirm 0 final", "confirm 1 restart", "start 1"));
  job.End(1, Crash());
  job.Advance(Milliseconds(99));
  EXPECT_THAT(job.Take(), ElementsAre("confirm 1 restart"));
  job.Advance(Milliseconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("start 1"));
}

TEST(SupervisorTest, AWorkerIsJoiningFromItsConnectionUntilItsFirstCommit) {
  FakeJob job(2);
  job.Train({0, 1});
  job.End(1, Killed());
  EXPECT_FALSE(job.supervisor.is_joining(ReplicaId{1}));
  job.Connect(1);
  EXPECT_TRUE(job.supervisor.is_joining(ReplicaId{1}));
  EXPECT_FALSE(job.supervisor.is_joining(ReplicaId{0}));
  job.Train({0, 1});
  EXPECT_FALSE(job.supervisor.is_joining(ReplicaId{1}));
}

TEST(SupervisorTest, OutlastsAProgramThatIsMissingForAMoment) {
  FakeJob job(2);
  job.start_error = absl::InvalidArgumentError("text file busy");
  job.End(1, Crash());
  job.start_error = absl::OkStatus();
  job.Advance(Seconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("confirm 1 restart", "confirm 1 restart", "start 1"));
  EXPECT_THAT(job.log, Contains(HasSubstr("rank 1 did not start (text file busy)")));
}

TEST(SupervisorTest, KillsAnEvictedLaunchButNotItsSuccessor) {
  FakeJob job(2);
  job.Train({0, 1});
  const event::Evicted eviction = {ReplicaId{1}, job.launch(1), "made no progress for 10m"};
  job.Send(eviction);
  job.End(1, Killed());
  job.Send(eviction);
  job.Send(event::Evicted{ReplicaId{7}, {}, "was started by hand"});
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 1", "confirm 1 restart", "start 1"));
  job.Train({0, 1});
  EXPECT_THAT(job.log, ElementsAre("rank 1 hung (made no progress for 10m), and is killed",
                                   HasSubstr("recovered in")));
}

TEST(SupervisorTest, NeverKillsTheOnlyWorkerOrTheLastHolderForBeingStopped) {
  FakeJob alone(1);
  alone.Stop(0);
  alone.Advance(Hours(1));
  EXPECT_THAT(alone.Take(), IsEmpty());

  FakeJob job(3);
  job.Train({0, 1});
  for (const int rank : {0, 1, 2}) job.Stop(rank);
  job.Advance(Seconds(60));
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 2"));
  job.supervisor.OnContinued(ReplicaId{1});
  job.Advance(Seconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 0"));
}

TEST(SupervisorTest, DoesNotCountTimeInWhichItWasSuspendedItself) {
  FakeJob job(2);
  job.Stop(0);
  job.Advance(Seconds(4));
  job.supervisor.OnTimeLost();
  job.Advance(Seconds(4));
  EXPECT_THAT(job.Take(), IsEmpty());
  job.Advance(Seconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 0"));
}

TEST(SupervisorTest, AFailedJobGivesWorkersAMomentAndThenStopsThem) {
  FakeJob job(3);
  job.End(2, Crash());
  job.Take();
  job.Send(event::Failed{absl::InvalidArgumentError("the state is gone")});
  job.Advance(Seconds(1));
  job.End(0, {.status = 1});
  job.End(2, {.status = 1});
  EXPECT_THAT(job.Take(), ElementsAre("confirm 0 final", "confirm 2 final"));
  job.Advance(Seconds(11));
  EXPECT_THAT(job.Take(), ElementsAre("SIGTERM 1", "SIGCONT 1", "SIGKILL 1"));
  job.End(1, Killed());
  EXPECT_EQ(job.Finish(), 1);
  EXPECT_THAT(job.log, Contains("the state is gone; last failure: rank 2 exited with status 3; its "
                                "last output:"));
  EXPECT_THAT(job.log, Contains("  | out of luck"));
}

TEST(SupervisorTest, TakesAnEchoedSignalAsOneAndGivesUpOnTheUnkillable) {
  FakeJob job(1);
  job.supervisor.Interrupt(SIGTERM, SIGTERM);
  job.supervisor.Interrupt(SIGTERM, SIGTERM);
  job.Tick();
  job.Advance(Seconds(1));
  EXPECT_THAT(job.Take(), ElementsAre("SIGTERM 0", "SIGCONT 0"));
  job.supervisor.Interrupt(SIGTERM, SIGTERM);
  job.Tick();
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 0"));
  job.Advance(Seconds(30));
  EXPECT_TRUE(job.supervisor.done());
  EXPECT_EQ(job.Finish(), 128 + SIGTERM);
}

TEST(FinishTest, WaitsForAFinisherForEverAndForAStartUpToTheStepTimeout) {
  FakeJob job(2);
  job.Train({0});
  job.FinishWith({0});
  job.Advance(Seconds(599));
  EXPECT_THAT(job.Take(), IsEmpty());
  job.Advance(Hours(1));
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 1"));
  job.End(1, Killed());
  job.End(0, {});
  EXPECT_THAT(job.Take(), ElementsAre("confirm 1 restart", "start 1", "confirm 0 final"));
  job.End(1, {.stages = 1});
  EXPECT_TRUE(job.supervisor.done());
  EXPECT_EQ(job.Finish(), 0);
}

TEST(FinishTest, WaitsForAHolderThatHasNotYetHeardOfTheEnd) {
  FakeJob job(2);
  job.Train({0, 1});
  job.FinishWith({1});
  job.status.replicas[0].holds_state = true;
  job.End(1, {});
  job.Advance(Seconds(60));
  EXPECT_THAT(job.Take(), ElementsAre("confirm 1 final"));
}

TEST(FinishTest, AFinisherThatFailsComesBackAndFailsTheJobTheSecondTime) {
  const auto status = [](const std::vector<Exit>& exits) {
    FakeJob job(2);
    job.Train({0, 1});
    job.FinishWith({0, 1});
    job.End(0, {});
    for (Exit exit : exits) {
      EXPECT_FALSE(job.supervisor.done());
      exit.stages = 1;
      job.End(1, exit);
      job.Advance(Seconds(10));
    }
    EXPECT_TRUE(job.supervisor.done());
    return job.Finish();
  };
  EXPECT_EQ(status({Crash(), {}}), 0);
  EXPECT_EQ(status({Killed(), Killed(), Killed(), {}}), 0);
  EXPECT_EQ(status({Crash(), Crash()}), 1);
  EXPECT_EQ(status({{.signal = SIGSEGV}, {.signal = SIGSEGV}}), 1);
}

TEST(FinishTest, ReplacesAStoppedFinisher) {
  FakeJob job(2);
  job.Train({0, 1});
  job.FinishWith({0, 1});
  job.Stop(0);
  job.Advance(Seconds(60));
  job.End(0, Killed());
  EXPECT_THAT(job.Take(), ElementsAre("SIGKILL 0", "confirm 0 restart", "start 0"));
}

TEST(SupervisorTest, AHostThatIsDrainedBeforeTheFirstQuorumLeavesTheJobToTheOthers) {
  for (const int nodes : {1, 2}) {
    FakeJob job(1, {.nodes = nodes});
    job.Connect(0);
    job.status.total_steps = 10;
    job.supervisor.Drain(ReplicaId{0});
    job.End(0, {});
    EXPECT_EQ(job.Finish(), nodes == 1 ? 1 : 0);
    EXPECT_THAT(job.log.back(), HasSubstr(nodes == 1 ? "failed" : "goes on without this host"));
  }
}

TEST(RecoveryLogTest, GivesEachPhaseOfARecoveryInOneLine) {
  FakeJob job(3);
  job.status.step = 811;
  job.Train({0, 1, 2});
  job.Send(event::QuorumBroken{job.status.quorum, "a link closed"});
  job.Advance(Milliseconds(1));
  job.End(2, Killed());
  job.Advance(Milliseconds(8));
  job.Train({0, 1});
  job.Advance(Milliseconds(302));
  job.Connect(2);
  job.Advance(Milliseconds(3));
  job.Form({0, 1, 2});
  job.Advance(Milliseconds(2));
  job.Send(event::Healed{ReplicaId{2}, 795 * 1024, {ReplicaId{0}, ReplicaId{1}}, Milliseconds(2)});
  job.Advance(Milliseconds(6));
  job.Commit({0, 1, 2});
  EXPECT_THAT(job.log,
              ElementsAre("rank 2 was killed by SIGKILL at step 812 and recovered in 322ms: "
                          "survivors resumed after 9.0ms; restart 1.0ms, start-up 310ms, "
                          "quorum 3.0ms, healed 795 KiB from ranks 0, 1 in 2.0ms, first "
                          "commit 6.0ms"));
  job.FinishWith({0, 1, 2});
  for (const int rank : {0, 1, 2}) job.End(rank, {});
  job.Finish();
  EXPECT_EQ(job.log.back(),
            "the job finished 814 steps in 322ms, with 1 failure and 1 heal; this run trained 3 "
            "steps, having joined at step 811");
}

TEST(RecoveryLogTest, CountsSurvivorsThatWentOnBeforeTheExitWasSeen) {
  FakeJob job(2);
  job.Train({0, 1});
  job.Stop(1);
  job.Advance(Seconds(5));
  job.Advance(Milliseconds(10));
  job.Train({0});
  job.Advance(Milliseconds(90));
  job.End(1, Killed());
  job.Train({0, 1});
  EXPECT_THAT(job.log, ElementsAre(HasSubstr(
                           "rank 1 was stopped at step 1 and recovered in 5.1s: detected after 5s; "
                           "survivors resumed after 5.01s; restart 100ms")));
}

TEST(RecoveryLogTest, NamesTheStepOfADeathThatIsSeenLate) {
  FakeJob job(2);
  job.Train({0, 1});
  job.Train({0});
  job.Commit({0});
  job.End(1, Killed());
  job.Train({0, 1});
  EXPECT_THAT(job.log, ElementsAre(HasSubstr("killed by SIGKILL at step 1 and recovered")));
}

TEST(RecoveryLogTest, NamesTheStepThatSurvivorsRedoButOnlyABoundAfterARollback) {
  for (const bool rolls_back : {false, true}) {
    FakeJob job(2);
    job.status.step = 7;
    job.Train({0, 1});
    job.End(1, Killed());
    job.status.step = 7;
    if (rolls_back) job.Send(event::RolledBack{8, 7});
    job.Train({0});
    job.Train({0, 1});
    EXPECT_THAT(job.log.back(),
                HasSubstr(rolls_back ? "at step 8 or later and" : "at step 7 and recovered"));
  }
}

TEST(RecoveryLogTest, ShowsFailuresThatAreSlowToRecoverOrNeverDo) {
  FakeJob job(2);
  job.Train({0, 1});
  job.End(1, Crash());
  job.Advance(Seconds(60));
  job.End(1, Killed());
  job.Finish();
  EXPECT_THAT(
      job.warnings,
      Contains(HasSubstr("status 3 at step 1 or later and is still recovering after 3s")).Times(1));
  EXPECT_THAT(job.warnings,
              Contains(HasSubstr("status 3 at step 1 or later and failed again")).Times(1));
  EXPECT_THAT(job.warnings,
              Contains(HasSubstr("SIGKILL at step 1 or later and the job ended")).Times(1));
}

TEST(RecoveryLogTest, WarnsOfRollbacksQuarantinesAndWaitsButNotOfRoutine) {
  FakeJob job(2);
  job.Train({0, 1});
  EXPECT_THAT(job.log, IsEmpty());
  job.Send(event::RolledBack{9, 0});
  job.Send(event::Quarantined{ReplicaId{0}, ReplicaId{1}, Seconds(1)});
  job.Send(event::Waiting{"waiting for rank 1"});
  EXPECT_EQ(job.warnings.size(), 3);
}

TEST(RecoveryLogTest, BeforeAnyWorkerConnectsItWarnsOnlyOfAWaitForAnEarlierQuorum) {
  FakeJob job(2);
  job.Send(event::Waiting{"waiting for rank 1 to join the first quorum"});
  EXPECT_THAT(job.warnings, IsEmpty());
  job.status.quorum = QuorumId{1};
  job.Send(event::Waiting{"waiting for rank 1 to respond"});
  EXPECT_EQ(job.warnings.size(), 1);
}

TEST(DrillTest, TheSeedFixesTheVictimsAndTheirDeathsAreNotHeldAgainstThem) {
  const auto victims = [](std::uint64_t seed) {
    RunOptions options = WithDrill(DrillKind::kKill, Seconds(5), seed);
    options.max_restarts = 0;
    FakeJob job(4, options);
    std::vector<int> ranks;
    for (int strike = 1; strike <= 6; ++strike) {
      job.Train({0, 1, 2, 3});
      ranks.push_back(NextVictim(job));
      EXPECT_EQ(job.Now(), absl::UnixEpoch() + strike * Seconds(5));
      job.End(ranks.back(), Killed());
    }
    return ranks;
  };
  std::mt19937_64 reference(7);
  std::vector<int> expected(6);
  for (int& rank : expected) rank = static_cast<int>(reference() % 4);
  EXPECT_EQ(victims(7), expected);
  EXPECT_NE(victims(8), expected);
}

TEST(DrillTest, SparesTheLastHolderAndTheRecovering) {
  FakeJob job(2, WithDrill(DrillKind::kKill, Seconds(1)));
  job.Train({0, 1});
  const int victim = NextVictim(job);
  job.End(victim, Killed());
  job.Train({1 - victim});
  job.Connect(victim);
  EXPECT_EQ(NextVictim(job), -1);
  job.Train({0, 1});
  EXPECT_NE(NextVictim(job), -1);
}

TEST(DrillTest, LetsTheJobRunForAsLongAsItHeldItUp) {
  FakeJob job(4, WithDrill(DrillKind::kStop, Milliseconds(1)));
  job.Train({0, 1, 2, 3});
  const int victim = NextVictim(job);
  EXPECT_EQ(NextVictim(job, Seconds(4)), -1);
  job.End(victim, Killed());
  job.Train({0, 1, 2, 3});
  EXPECT_EQ(NextVictim(job, Milliseconds(3900)), -1);
  EXPECT_NE(NextVictim(job, Milliseconds(200)), -1);
}

TEST(DrillTest, StopsAtTheFinish) {
  FakeJob job(2, WithDrill(DrillKind::kKill, Seconds(1)));
  job.Train({0, 1});
  job.FinishWith({0, 1});
  EXPECT_EQ(NextVictim(job), -1);
}

TEST(DrillTest, WarnsOnceWhenItCanDoNothing) {
  for (const int workers : {1, 2}) {
    FakeJob job(workers, WithDrill(DrillKind::kKill, Seconds(1)));
    job.Train({0});
    if (workers == 2) job.End(1, {});
    EXPECT_EQ(NextVictim(job), -1);
    EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("the drill does nothing")));
  }
}

}  // namespace
}  // namespace muster::launch
