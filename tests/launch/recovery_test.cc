// How a job that `muster run` supervises goes on: after SIGTERM, with shards, and in field
// failures.

#include <algorithm>
#include <csignal>
#include <map>
#include <string>
#include <vector>

#include "launch/process/reserved_port.h"
#include "net/socket.h"
#include "training.h"

namespace muster::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// Zero if that rank has not committed a step yet.
pid_t LastPid(const Process& job, int rank) {
  const std::string out = job.out();
  const std::string label = absl::StrCat("rank ", rank, " pid ");
  const std::size_t at = out.rfind(label);
  const bool whole = at != std::string::npos && out.find('\n', at) != std::string::npos;
  return whole ? std::stoi(out.substr(at + label.size())) : 0;
}

TEST_F(TrainingTest, AWorkerThatGetsSigtermLeavesAfterItsStepAndNoneIsRedone) {
  Process job = Start("-n 3 --heartbeat-timeout 10m");
  kill(AwaitPid(job, "rank 1 pid"), SIGTERM);
  EXPECT_THAT(job.AwaitErr("was back in").value_or(job.err()), HasSubstr("rank 1 left on SIGTERM"));
  ExpectAllFinish(job, 3);
  EXPECT_THAT(job.out(), Not(HasSubstr("redoes")));
  EXPECT_THAT(job.err(), HasSubstr("with 0 failures"));
}

TEST_F(TrainingTest, OneWorkersSigtermAfterTheLastStepDoesNotFailTheJob) {
  Hurry();
  Process job =
      Start("-n 2", R"($TRAIN; [ $MUSTER_RANK = 0 ] || ! mkdir "$DIR/once" || kill -TERM $$)");
  ExpectAllFinish(job, 3);
}

TEST_F(TrainingTest, SigtermEndsAWorkerThatIsStuckOnceTheLeaveTimeoutHasPassed) {
  Process alone({COUNTING_WORKER_PATH, "3000", dir_ / "hurry"},
                {{"HANG_FILE", dir_ / "hang"}, {"LEAVE_TIMEOUT", "100ms"}});
  AwaitPid(alone);
  WriteFile(dir_ / "hang", "");
  ASSERT_TRUE(Eventually([&] { return access((dir_ / "hang").c_str(), F_OK) != 0; }));
  alone.Signal(SIGTERM);
  EXPECT_EQ(alone.Wait(), 128 + SIGTERM);
}

TEST_F(TrainingTest, AFaultOfAnyRankRestartsItsWholeReplica) {
  Process job = Start("-n 4 --ranks-per-replica 2 --heartbeat-timeout 3s");
  for (const auto& [rank, signal] : {std::pair(3, SIGKILL), {0, SIGSTOP}}) {
    ASSERT_TRUE(Eventually([&] { return LastPid(job, rank) != 0; }));
    kill(LastPid(job, rank), signal);
    EXPECT_THAT(job.AwaitErr("recovered in").value_or(job.err()),
                ContainsRegex(absl::StrCat("rank ", rank, " was (killed|stopped).*healed 16 B")));
  }
  ExpectAllFinish(job, 4);
}

TEST_F(TrainingTest, ShardedReplicasFinishUnderADrill) {
  Process job = Start("-n 6 --ranks-per-replica 2 --drill kill --drill-interval 1ms");
  for (int recovery = 0; recovery < 8; ++recovery) ASSERT_TRUE(job.AwaitErr("healed")) << job.err();
  Hurry();
  EXPECT_EQ(job.Wait(), 0) << job.err();
  EXPECT_THAT(job.out(), HasSubstr("done 36000"));
  EXPECT_THAT(job.err(), Not(HasSubstr("rollback")));
}

TEST_F(TrainingTest, UnderShrinkOnlyAVictimIsNotRestarted) {
  Process job = Start("-n 3 --shrink-only");
  kill(AwaitPid(job, "rank 1 pid"), SIGKILL);
  ASSERT_TRUE(job.AwaitErr("was not restarted, because of --shrink-only")) << job.err();
  ExpectAllFinish(job, 2);
}

// All workers restart against a coordinator that lives on, and one of them does so twice. Their old
// ports are listened on again, so a call to an address from a past life would be seen.
TEST_F(TrainingTest, NobodyDialsAnAddressFromAnEarlierLife) {
  std::vector<launch::ReservedPort> ports;
  for (int rank = 0; rank < 3; ++rank) {
    ports.push_back(launch::ReservedPort::Take().value());
    WriteFile(dir_ / absl::StrCat("port", rank), absl::StrCat(ports.back().number));
  }
  Process job = Start("-n 3 --min-replicas 3 --heartbeat-timeout 10m", R"(
    port=$(cat "$DIR/port$MUSTER_RANK")
    mkdir "$DIR/first$MUSTER_RANK" 2>/dev/null && MUSTER_LISTEN_PORT=$port exec $TRAIN
    until [ -e "$DIR/again" ]; do sleep 0.01; done
    [ $MUSTER_RANK = 1 ] && mkdir "$DIR/second" 2>/dev/null && CRASH_AFTER_CONNECTING=1 exec $TRAIN
    exec $TRAIN)");
  const std::vector<pid_t> pids = {AwaitPid(job), AwaitPid(job), AwaitPid(job)};
  for (const pid_t pid : pids) kill(pid, SIGSTOP);
  for (const pid_t pid : pids) kill(pid, SIGKILL);
  std::vector<UniqueFd> traps;
  for (const launch::ReservedPort& port : ports) {
    ASSERT_TRUE(Eventually([&] {
      absl::StatusOr<UniqueFd> trap = ListenTcp({"127.0.0.1", port.number});
      if (!trap.ok()) return false;
      traps.push_back(*std::move(trap));
      return true;
    }));
  }
  WriteFile(dir_ / "again", "");

  ExpectAllFinish(job, 3);
  EXPECT_THAT(job.err(), HasSubstr("with 4 failures"));
  for (const UniqueFd& trap : traps) EXPECT_FALSE(AcceptTcp(trap.get())->valid());
}

TEST_F(TrainingTest, AKillBetweenReductionAndCommitCountsEachMicroBatchOnce) {
  Hurry();
  Process job = Start("-n 3 --min-replicas 3", R"(
    [ $MUSTER_RANK = 1 ] && mkdir "$DIR/once" 2>/dev/null && export KILL_BEFORE_COMMIT=700
    SHOW_SHARES=1 exec $TRAIN)");
  ExpectAllFinish(job, 3);
  EXPECT_THAT(job.err(), ContainsRegex("rank 1 was killed by SIGKILL at step 700"));
  std::map<std::string, int> counts;
  for (const std::string& line : Lines(job.out())) {
    if (line.starts_with("step ")) ++counts[line];
  }
  EXPECT_EQ(counts.size(), 3000 * 12);
  EXPECT_TRUE(std::ranges::all_of(counts, [](const auto& count) { return count.second == 1; }));
}

TEST_F(TrainingTest, TheLogSaysWhereTheTimeOfALargeRecoveryWent) {
  Process job = Start("-n 4 --heartbeat-timeout 2s", "BALLAST_MIB=64 exec $TRAIN");
  kill(AwaitPid(job, "rank 2 pid"), SIGSTOP);
  // Half of the ballast is the same in every process.
  EXPECT_THAT(
      job.AwaitErr("recovered in").value_or(job.err()),
      ContainsRegex("detected after .*s; survivors resumed after .*s; restart .*s, start-up "
                    ".*s, quorum .*s, healed 64(.0)? MiB \\(32 MiB matched already\\) from ranks "
                    "0, 1, 3 in .*s, first commit"));
  ExpectAllFinish(job, 4);
}

}  // namespace
}  // namespace muster::test
