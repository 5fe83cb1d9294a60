// `muster run --ranks-per-replica` with real processes that need not use Muster.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>
#include <map>
#include <string>
#include <vector>

#include "helpers.h"
#include "net/socket.h"

namespace muster::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::UnorderedElementsAre;

TEST(RanksTest, EachReplicaIsAWorldOfItsOwnToTorch) {
  Process job(RunScript("-n 4 --ranks-per-replica 2",
                        "echo $MUSTER_RANK/$MUSTER_WORLD_SIZE/$MUSTER_RANKS_PER_REPLICA "
                        "$RANK/$WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE "
                        "$MASTER_ADDR$TORCHELASTIC_USE_AGENT_STORE"),
              {{"RANK", "9"}, {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(Lines(job.out()),
              UnorderedElementsAre("0/4/2 0/2 0 2 127.0.0.1", "1/4/2 1/2 1 2 127.0.0.1",
                                   "2/4/2 0/2 2 2 127.0.0.1", "3/4/2 1/2 3 2 127.0.0.1"));
}

TEST(RanksTest, WithOneRankTorchsVariablesAreTheJobsAndAnInheritedSizeIsRemoved) {
  Process job(RunScript("-n 1", "echo ${MUSTER_RANKS_PER_REPLICA-unset} $RANK ${MASTER_PORT:+set}"),
              {{"MUSTER_RANKS_PER_REPLICA", "4"}});
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_EQ(job.out(), "unset 0 set\n");
}

TEST(RanksTest, AWorkerIsToldWhetherItWouldRestartAlone) {
  const auto shown = [](const std::string& flags) {
    Process job(RunScript(flags, "echo $MUSTER_RESTARTS"));
    EXPECT_EQ(job.Wait(), 0);
    return job.out();
  };
  EXPECT_EQ(shown("-n 1"), "one\n");
  EXPECT_EQ(shown("-n 1 --restart all"), "all\n");
  EXPECT_EQ(shown("-n 1 --max-restarts 0"), "none\n");
}

TEST(RanksTest, TheUsersOwnVariablesStandUnlessTheJobNeedsTorchruns) {
  const auto shown = [](const std::string& flags) {
    Process job(RunScript(flags, "echo $RANK/$WORLD_SIZE ${LOCAL_RANK-unset} $MUSTER_HOSTING"),
                {{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MUSTER_HOSTING", "hosted"}});
    EXPECT_EQ(job.Wait(), 0);
    return Lines(job.out());
  };
  EXPECT_THAT(shown("-n 2"), UnorderedElementsAre("0/1 unset hosted", "0/1 unset hosted"));
  EXPECT_THAT(shown("-n 2 --restart all"), UnorderedElementsAre("0/2 0 hosted", "1/2 1 hosted"));
}

TEST(RanksTest, MusterStillSeesTheWholeJob) {
  Process job(RunScript("-n 4 --ranks-per-replica 2",
                        "[ $MUSTER_RANK != 3 ] || " MUSTER_CLI_PATH " env --json"));
  EXPECT_EQ(job.Wait(), 0);
  for (const char* part : {R"("launcher":"muster")", R"("rank":3)", R"("world_size":4)",
                           R"("local_rank":3)", R"("warnings":[])"}) {
    EXPECT_THAT(job.out(), HasSubstr(part));
  }
  EXPECT_THAT(job.err(), Not(HasSubstr("warning")));
}

TEST(RanksTest, RefusesCountsThatDoNotFit) {
  Process uneven(RunScript("-n 3 --ranks-per-replica 2", "echo started"));
  EXPECT_EQ(uneven.Wait(), 2);
  EXPECT_THAT(uneven.err(), HasSubstr("-n is 3, which is no multiple of --ranks-per-replica (2)"));
  Process few(RunScript("-n 4 --ranks-per-replica 2 --min-replicas 3", "echo started"));
  EXPECT_EQ(few.Wait(), 2);
  EXPECT_THAT(few.err(), HasSubstr("--min-replicas is 3"));
  EXPECT_THAT(uneven.out() + few.out(), IsEmpty());
}

struct Started {
  pid_t pid = 0;
  std::uint16_t port = 0;
};

// Reads the next `count` lines of "RANK PID PORT".
std::map<int, Started> AwaitStarts(Process& job, int count) {
  std::map<int, Started> ranks;
  for (int line = 0; line < count; ++line) {
    const std::vector<std::string> words = absl::StrSplit(job.AwaitOut(" ").value(), ' ');
    ranks[std::stoi(words.at(0))] = {std::stoi(words.at(1)),
                                     static_cast<std::uint16_t>(std::stoi(words.at(2)))};
  }
  return ranks;
}

bool IsTaken(std::uint16_t port) {
  const UniqueFd fd(socket(AF_INET, SOCK_STREAM, 0));
  const SocketAddress address = Resolve({"127.0.0.1", port}).value().front();
  return bind(fd.get(), address.get(), address.size()) != 0 && errno == EADDRINUSE;
}

TEST(RanksTest, AReplicaRestartsAsAWholeOnAFreshPortThatIsKeptForIt) {
  Process job(
      RunScript("-n 4 --ranks-per-replica 2", "echo $MUSTER_RANK $$ $MASTER_PORT; exec sleep 600"));
  const std::map<int, Started> first = AwaitStarts(job, 4);
  EXPECT_EQ(first.at(0).port, first.at(1).port);
  EXPECT_EQ(first.at(2).port, first.at(3).port);
  EXPECT_NE(first.at(0).port, first.at(2).port);
  EXPECT_TRUE(IsTaken(first.at(2).port));
  EXPECT_TRUE(ListenTcp({"127.0.0.1", first.at(2).port}).ok());

  kill(first.at(3).pid, SIGKILL);
  const std::map<int, Started> second = AwaitStarts(job, 2);
  EXPECT_EQ(second.at(2).port, second.at(3).port);
  EXPECT_NE(second.at(2).port, first.at(2).port);
  EXPECT_EQ(StateOf(first.at(2).pid), 'Z');
  for (const int rank : {0, 1}) EXPECT_NE(StateOf(first.at(rank).pid), 'Z');
  EXPECT_THAT(job.AwaitErr("warning").value_or(""), HasSubstr("rank 3 was killed by SIGKILL"));
}

// Rank 0 fails as soon as rank 1's end of a pipe closes, which is before rank 1 can be reaped.
TEST(RanksTest, TheExitSummaryNamesTheRankThatDiedAndNotTheOneThatMissedIt) {
  for (int round = 0; round < 5; ++round) {
    const TempDir dir;
    ASSERT_EQ(mkfifo((dir / "link").c_str(), 0600), 0);
    Process job(RunScript("-n 2 --ranks-per-replica 2 --max-restarts 0", R"(
      if [ $RANK = 0 ]; then read word < "$LINK"; echo peer closed; exit 1; fi
      exec 3> "$LINK"; echo my pid $$; exec sleep 600)"),
                {{"LINK", dir / "link"}});
    kill(AwaitPid(job), SIGKILL);
    EXPECT_EQ(job.Wait(), 1);
    EXPECT_THAT(Lines(job.err()), Contains(ContainsRegex("error: rank 1 was killed by SIGKILL")));
    EXPECT_THAT(job.err(), HasSubstr("| my pid"));
  }
}

}  // namespace
}  // namespace muster::test
