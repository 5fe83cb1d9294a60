// A Job of several processes once it has started: communicators, failures, and every way to end.

#include <csignal>
#include <filesystem>
#include <string>

#include <absl/strings/str_cat.h>

#include "muster/coordination_service.h"
#include "support/status.h"
#include "worker/launched_job.h"

namespace muster::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

class LifecycleTest : public LaunchedJobTest {
 protected:
  // With arguments alone, which give the job no id.
  Process& StartByHand(int rank, int size, const std::string& script) {
    return Start(
        absl::StrCat("coordinator=", port_.address(), " rank=", rank, " size=", size, " ", script),
        {});
  }
};

TEST_F(LifecycleTest, RanksShareAStoreBarriersAndSeveralCommunicators) {
  for (const int rank : {0, 1, 2}) {
    StartRank(rank, 3,
              absl::StrCat("init set:k", rank, " get:k", (rank + 1) % 3,
                           " barrier live sum sum:10 sum:100 barrier shutdown"));
  }
  for (const int rank : {0, 1, 2}) {
    ExpectSuccess(
        workers_[rank],
        absl::StrCat("rank ", rank, " of 3 on devices ", rank, "\nset\ngot k", (rank + 1) % 3,
                     "\npassed\nlive 0 1 2\nsum 6\nsum 60\nsum 600\npassed\nshut down\n"));
  }
}

TEST_F(LifecycleTest, ProcessesMayInitializeAgainAndAgainOnOnePort) {
  std::string script = "init sum shutdown";
  for (int i = 0; i < 20; ++i) script += " init sum shutdown";
  for (const int rank : {0, 1, 2}) StartRank(rank, 3, script);
  for (Process& worker : workers_) {
    ExpectSuccess(worker, "");
    EXPECT_EQ(Occurrences(worker.out(), "sum 6\n"), 21);
  }
}

TEST_F(LifecycleTest, TheHostStaysUntilTheOthersAreDone) {
  for (const std::string options : {"", "recoverable=yes "}) {
    Process& host = StartRank(0, 2, options + "init set:key");
    Process& other = StartRank(1, 2, options + "init await:" + gate() + " get:key");
    ASSERT_TRUE(host.AwaitOut("set"));
    if (!options.empty()) {
      ASSERT_TRUE(host.AwaitErr("keeping the coordinator up for 1 of 2 ranks"));
    }
    OpenGate();
    ExpectSuccess(other, "got key");
    ExpectSuccess(host, "");
    std::filesystem::remove(gate());
  }
}

TEST_F(LifecycleTest, ARankThatLeavesWithoutShutdownExitsCleanlyAndIsNamed) {
  for (const auto& [ending, status] : {std::pair("exit", 0), {"abandon", 0}, {"throw", 3}}) {
    Process& host = StartRank(0, 2, "init barrier get:never");
    Process& leaver = StartRank(1, 2, absl::StrCat("init barrier ", ending));
    EXPECT_EQ(leaver.Wait(), status) << ending;
    EXPECT_EQ(leaver.err(), "") << ending;
    ExpectFailure(host, ContainsRegex("error: [^\n]*rank 1 failed"));
  }
}

TEST_F(LifecycleTest, TheOthersDoNotOutwaitAHostThatHasGone) {
  for (const std::string ending : {"exit", "abandon"}) {
    Process& host = StartRank(0, 2, "init get:ready " + ending);
    Process& other = StartRank(1, 2, "init ?set:ready get:never");
    ExpectSuccess(host, "");
    ExpectFailure(other, ContainsRegex("error: [^\n]*rank 0"));
  }
}

TEST_F(LifecycleTest, AForkedChildLeavesTheJobAlone) {
  for (const int rank : {0, 1}) StartRank(rank, 2, "init fork sum barrier");
  for (Process& worker : workers_) ExpectSuccess(worker, "child status 0\nsum 3\npassed\n");
}

TEST_F(LifecycleTest, AJobWithNoIdIsNotDisturbedByItsDouble) {
  for (const int rank : {0, 1}) StartByHand(rank, 2, "init await:" + gate() + " sum");
  ASSERT_TRUE(workers_[1].AwaitOut("awaiting"));
  for (const int rank : {0, 1}) {
    ExpectFailure(
        StartByHand(rank, 2, "init sum:2"),
        AllOf(HasSubstr(absl::StrCat(":", port_.number())), HasSubstr("MUSTER_COORDINATOR=:PORT")));
  }
  OpenGate();
  for (const int rank : {0, 1}) ExpectSuccess(workers_[rank], "sum 3");
}

TEST_F(LifecycleTest, ACommunicatorNamesTheRankThatDidNotAskAndCanBeTriedAgain) {
  Process& host =
      StartRank(0, 2, "init timeout=200ms ?sum timeout=10m barrier await:" + gate() + " sum");
  Process& other = StartRank(1, 2, "init barrier timeout=200ms ?sum timeout=10m sum");
  EXPECT_TRUE(host.AwaitErr("rank 1 did not ask for one within 200ms"));
  EXPECT_TRUE(other.AwaitErr("rank 0 did not ask for one within 200ms"));
  OpenGate();
  for (Process& worker : workers_) ExpectSuccess(worker, "sum 3");
}

TEST_F(LifecycleTest, ARecoverableJobGoesOnWithoutARankAndTakesItBack) {
  Process& victim = StartRank(2, 3, "recoverable=yes init sum await:never");
  for (const int rank : {0, 1}) StartRank(rank, 3, "recoverable=yes init sum live sum:10");
  ASSERT_TRUE(victim.AwaitOut("awaiting"));
  workers_.pop_front();
  for (Process& worker : workers_) ASSERT_EQ(worker.AwaitOut("live"), "live 0 1");

  StartRank(2, 3, "recoverable=yes init sum:10");
  for (Process& worker : workers_) ExpectSuccess(worker, "sum 60");
}

TEST_F(LifecycleTest, NoAddressFromAnEarlierAttemptIsDialled) {
  ASSERT_OK_AND_ASSIGN(const auto service,
                       CoordinationService::Start({.bind_address = port_.address(),
                                                   .node_count = 3,
                                                   .heartbeat_timeout = absl::Minutes(10),
                                                   .recoverable = true}));
  // One exchange ends, and in the next, rank 1 offers an address that is dead afterwards.
  StartByHand(0, 3, "init sum timeout=1s ?sum await:never");
  StartByHand(1, 3, "init sum sum");
  StartByHand(2, 3, "init sum await:never");
  ASSERT_TRUE(workers_[0].AwaitOut("awaiting"));
  workers_.clear();

  for (const int rank : {2, 0}) ASSERT_TRUE(StartByHand(rank, 3, "init sum:10").AwaitOut("rank"));
  StartByHand(1, 3, "init sum:10");
  for (Process& worker : workers_) ExpectSuccess(worker, "sum 60");
}

TEST_F(LifecycleTest, AReplicaSharesItsJobsCoordinatorAndMayOutliveIt) {
  for (const std::string script : {"init sum train barrier sum", "init replica shutdown train"}) {
    workers_.clear();
    for (const int rank : {0, 1}) StartRank(rank, 2, script);
    for (Process& worker : workers_) ExpectSuccess(worker, DigestLine());
  }
}

TEST_F(LifecycleTest, AJobAfterAReplicaIsToldToComeFirst) {
  ExpectFailure(StartRank(0, 2, "replica init"), HasSubstr("initialize the Job before"));
}

TEST_F(LifecycleTest, ReplicasSurviveAnyRankButTheHostWithAJobOrWithout) {
  for (const std::string job : {"", "recoverable=yes init "}) {
    Process& victim = StartRank(1, 3, job + "die-at=5 train");
    Process& host = StartRank(0, 3, job + "train");
    Process& other = StartRank(2, 3, job + "train");
    EXPECT_EQ(victim.Wait(), 128 + SIGKILL);
    ExpectSuccess(host, DigestLine());
    ExpectSuccess(other, DigestLine());
  }
}

TEST_F(LifecycleTest, AReplicaWhoseHostHasDiedSaysWhatWouldSurviveThat) {
  StartRank(0, 2, "die-at=5 train");
  ExpectFailure(StartRank(1, 2, "outage=1s train"),
                AllOf(HasSubstr("UNAVAILABLE"), HasSubstr("muster run")));
}

}  // namespace
}  // namespace muster::test
