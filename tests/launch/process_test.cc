#include <csignal>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "base/process_tree.h"
#include "helpers.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

// Prints three pids: of a child in the worker's group, of a grandchild outside it, and its own.
constexpr const char* kFamily = R"(
  sleep 600 & echo pid $!
  { setsid sh -c 'sleep 600 & echo pid $!; wait' & } | head -n 1
  echo pid $$
  exec sleep 600)";

TEST(RunTest, TellsEachWorkerItsPlace) {
  Process job(RunScript("-n 2",
                        "echo $MUSTER_RANK $MUSTER_LOCAL_RANK $MUSTER_WORLD_SIZE "
                        "${MUSTER_COORDINATOR%:*} ${#MUSTER_TOKEN} ${MUSTER_TERMINAL-no} $A"),
              {{"MUSTER_RANK", "9"},
               {"MUSTER_TOKEN", "old"},
               {"MUSTER_TERMINAL", "1"},
               {"A", "a"},
               {"OMP_NUM_THREADS", ""}});
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(Lines(job.out()),
              UnorderedElementsAre("0 0 2 127.0.0.1 32 no a", "1 1 2 127.0.0.1 32 no a"));
  EXPECT_THAT(
      Lines(job.err()),
      ElementsAre(
          HasSubstr("OMP_NUM_THREADS=1"),
          EndsWith(
              "with 0 failures and 0 heals; steps are counted only in a program with a Replica")));
}

TEST(RunTest, SeveralWorkersGetOneThreadEachUnlessTheUserHasChosen) {
  const auto run = [](const std::string& flags, const std::string& threads) {
    Process job(RunScript(flags, "echo ${OMP_NUM_THREADS:-all}"), {{"OMP_NUM_THREADS", threads}});
    EXPECT_EQ(job.Wait(), 0);
    return std::pair(job.out(), absl::StrContains(job.err(), "OMP_NUM_THREADS"));
  };
  EXPECT_THAT(run("-n 2", ""), testing::Pair("1\n1\n", true));
  EXPECT_THAT(run("-n 2", "6"), testing::Pair("6\n6\n", false));
  EXPECT_THAT(run("-n 1", ""), testing::Pair("all\n", false));
}

TEST(RunTest, WorkersInheritNoSignalStateDescriptorOrRaisedLimit) {
  Process job(InShell(R"(trap '' INT CHLD PIPE; ulimit -Sn 60; exec "$@" 7</dev/null <&-)",
                      RunScript("-n 1",
                                "ls /proc/$$/fd; ulimit -Sn; cat; "
                                "exec grep -E '^Sig(Blk|Ign)' /proc/self/status")));
  EXPECT_EQ(job.Wait(), 0) << job.err();
  // The C library keeps signals 32 and 33 to itself.
  EXPECT_THAT(Lines(job.out()), ElementsAre("0", "1", "2", "60", "SigBlk:\t0000000000000000",
                                            testing::MatchesRegex("SigIgn:\t0+[01][08]0000000")));
}

TEST(RunTest, StartsMoreWorkersThanTheSoftFileLimitWouldAllowAndNamesAHardOne) {
  Process job(InShell(R"(ulimit -Sn 64; exec "$@")", RunScript("-n 100", "echo $MUSTER_RANK")));
  EXPECT_EQ(job.Wait(), 0) << job.err();
  EXPECT_EQ(Lines(job.out()).size(), 100);

  Process refused(InShell(R"(ulimit -n 64; exec "$@")", RunScript("-n 100", "true")));
  EXPECT_EQ(refused.Wait(), 2);
  EXPECT_THAT(refused.err(), HasSubstr("ulimit -n"));
}

TEST(RunTest, GivesUpAfterFiveFailuresWithTheStatusAndLastOutput) {
  Process job(RunScript("-n 2 --join-timeout 3s", R"([ $MUSTER_RANK = 0 ] && exec sleep 600
      echo $MUSTER_LAUNCH_ID; printf 'no data' >&2; exit 3)"));
  EXPECT_EQ(job.Wait(), 1);
  const std::vector<std::string> launches = Lines(job.out());
  EXPECT_EQ(std::set(launches.begin(), launches.end()).size(), 5);
  EXPECT_THAT(job.err(), HasSubstr("rank 1 exited with status 3 and has failed 5 times in a row"));
  EXPECT_THAT(job.err(), HasSubstr("| no data"));
  EXPECT_THAT(Lines(job.err()).back(), HasSubstr("the job failed"));
}

TEST(RunTest, MaxRestartsReplacesTheLimitOfFive) {
  for (const int restarts : {0, 5}) {
    Process job(RunScript(absl::StrCat("-n 1 --max-restarts ", restarts), "echo up; kill $$"));
    EXPECT_EQ(job.Wait(), 1);
    EXPECT_EQ(Lines(job.out()).size(), restarts + 1);
    EXPECT_THAT(job.err(), HasSubstr("rank 0 was killed by SIGTERM and has no restarts left"));
  }
}

TEST(RunTest, SaysWhyAProgramCannotBeExecuted) {
  const TempDir dir;
  WriteFile(dir / "plain", "#!/bin/sh\n");
  WriteFile(dir / "windows", "#!/bin/sh\r\ntrue\r\n");
  std::filesystem::permissions(dir / "windows", std::filesystem::perms::owner_all);
  for (const auto& [program, why] :
       std::map<std::string, std::string>{{dir / "missing", "No such file"},
                                          {dir / "plain", "chmod +x"},
                                          {dir / "windows", "CRLF"},
                                          {dir.path(), "a directory"},
                                          {"echo hello", "separate words"}}) {
    Process job({MUSTER_CLI_PATH, "run", "-n", "3", "--", program});
    EXPECT_EQ(job.Wait(), 2);
    EXPECT_THAT(Lines(job.err()), ElementsAre(AllOf(HasSubstr(program), HasSubstr(why))));
  }
}

TEST(RunTest, AWorkersDescendantsAreGoneBeforeItsRestartAndAnothersAreNot) {
  Process job(RunScript("-n 2", absl::StrCat("[ $MUSTER_RANK = 0 ] && { (setsid sleep 600 & echo "
                                             "daemon pid $! >&2); exec sleep 600; }",
                                             kFamily)));
  const std::string line = job.AwaitErr("daemon").value();
  const pid_t daemon = std::stoi(line.substr(line.rfind(' ')));
  const std::vector<pid_t> pids = {AwaitPid(job), AwaitPid(job), AwaitPid(job)};
  kill(pids.back(), SIGKILL);
  ASSERT_TRUE(job.AwaitErr("rank 1 was killed by SIGKILL and was restarted in"));
  for (const pid_t pid : pids) EXPECT_EQ(StateOf(pid), 'Z');
  EXPECT_NE(StateOf(daemon), 'Z');
  job.Signal(SIGTERM);
  EXPECT_EQ(job.Wait(), 128 + SIGTERM);
  EXPECT_EQ(StateOf(daemon), 'Z');
}

TEST(RunTest, LeavesNothingBehindEvenIfItHasNoGroupOrVariables) {
  Process job(
      RunScript("-n 1", "{ setsid env -i sh -c 'echo pid $$; exec sleep 600' & } | head -n 1"));
  const pid_t escaped = AwaitPid(job);
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_EQ(StateOf(escaped), 'Z');
}

TEST(RunTest, LeavesNothingBehindWhenItIsKilledItself) {
  Process job(RunScript("-n 1", kFamily));
  std::vector<pid_t> pids = {AwaitPid(job), AwaitPid(job), AwaitPid(job)};
  for (const pid_t child : ChildrenOf(job.pid())) pids.push_back(child);
  job.Signal(SIGKILL);
  for (const pid_t pid : pids) EXPECT_TRUE(ReachesState(pid, 'Z'));
}

TEST(RunTest, SparesAChildThatItHadBeforeTheJob) {
  Process job(InShell(R"(sleep 600 & echo pid $!; exec "$@")", RunScript("-n 1", "true")));
  const pid_t stranger = AwaitPid(job);
  EXPECT_EQ(job.Wait(), 0);
  ASSERT_NE(StateOf(stranger), 'Z');
  kill(stranger, SIGKILL);
}

TEST(SignalTest, ForwardsASignalThatEndsTheJobEvenToAStoppedWorker) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    Process job(RunScript(
        "-n 1 --grace-period 10m",
        absl::StrCat("trap 'echo caught; exit 1' ", signal, "; echo pid $$; kill -STOP $$")));
    ASSERT_TRUE(ReachesState(AwaitPid(job), 'T'));
    job.Signal(signal);
    EXPECT_EQ(job.Wait(), 128 + signal);
    EXPECT_THAT(Lines(job.out()), ElementsAre(HasSubstr("pid"), "caught"));
  }
}

TEST(SignalTest, KillsAStubbornWorkerAfterTheGracePeriodOrASecondSignal) {
  for (const bool twice : {false, true}) {
    Process job(RunScript(twice ? "-n 1 --grace-period 10m" : "-n 1 --grace-period 50ms",
                          "trap '' TERM INT; echo pid $$; sleep 600"));
    const pid_t worker = AwaitPid(job);
    job.Signal(SIGTERM);
    ASSERT_TRUE(job.AwaitErr("got SIGTERM"));
    if (twice) job.Signal(SIGINT);
    EXPECT_EQ(job.Wait(), 128 + SIGTERM);
    EXPECT_EQ(StateOf(worker), 'Z');
  }
}

TEST(SignalTest, PassesOnUserSignalsAndHonoursNohup) {
  Process job(InShell(R"(trap '' HUP; exec "$@")", RunScript("-n 1", R"(
    trap 'echo one' USR1; trap 'exit 0' USR2; kill -HUP $$; echo ready
    while :; do sleep 0.02 & wait; done)")));
  ASSERT_TRUE(job.AwaitOut("ready"));
  job.Signal(SIGHUP);
  job.Signal(SIGUSR1);
  ASSERT_TRUE(job.AwaitOut("one"));
  job.Signal(SIGUSR2);
  EXPECT_EQ(job.Wait(), 0);
}

TEST(RunTest, RestartsAStoppedWorkerThatNeverConnected) {
  const TempDir dir;
  Process job(RunScript("-n 2 --heartbeat-timeout 200ms",
                        R"(mkdir "$DIR/once" 2>/dev/null && kill -STOP $$; echo done)"),
              {{"DIR", dir.path()}});
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(Lines(job.out()), ElementsAre("done", "done"));
  EXPECT_THAT(job.err(), testing::ContainsRegex("was stopped and was restarted.*detected after"));
}

TEST(RunTest, ADrillLetsAProgramThatNeverConnectsReachItsEnd) {
  for (const std::string kind : {"kill", "stop"}) {
    Process job(
        RunScript("-n 2 --max-restarts 0 --heartbeat-timeout 100ms --drill-interval 1ms "
                  "--drill-seed 5 --drill " +
                      kind,
                  "exec sleep 0.5"));
    EXPECT_EQ(job.Wait(), 0) << job.err();
    EXPECT_THAT(job.err(), HasSubstr("--drill-seed 5"));
    EXPECT_THAT(job.err(), HasSubstr("was restarted in"));
  }
}

}  // namespace
}  // namespace muster::test
