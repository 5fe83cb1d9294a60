// What goes wrong when real jobs start: odd launchers, proxies, ports, start order and restarts.

#include <csignal>
#include <string>
#include <thread>

#include <absl/strings/str_cat.h>

#include "muster/coordination_service.h"
#include "net/socket.h"
#include "rpc/client/probe.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/wait.h"
#include "worker/launched_job.h"

namespace muster::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class StartupTest : public EitherApiTest {};

Process::Environment OpenMpi(int rank, const std::string& variable, const std::string& uri) {
  return {{"OMPI_COMM_WORLD_RANK", absl::StrCat(rank)},
          {"OMPI_COMM_WORLD_SIZE", "2"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", absl::StrCat(rank)},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
          {variable, uri}};
}

TEST_P(StartupTest, AnAllocationWithNoStepRunsAloneAndWarnsOnce) {
  Process& worker = Start(Work() + " " + (uses_job() ? "train" : "init"),
                          {{"SLURM_JOB_ID", "77"}, {"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}});
  ExpectSuccess(worker, Result(1));
  EXPECT_THAT(worker.out(), HasSubstr("rank 0 of 1"));
  EXPECT_EQ(Occurrences(worker.err(), "srun was not used"), 1) << worker.err();
}

TEST_P(StartupTest, RunsUnderOpenMpi4WithNoSettings) {
  const std::string uri = absl::StrCat(65536LL * port_.id(), ".0;tcp://127.0.0.1:42979");
  for (const int rank : {0, 1}) Start(Work(), OpenMpi(rank, "OMPI_MCA_orte_hnp_uri", uri));
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, RunsUnderOpenMpi5WithNoSettings) {
  const std::string uri = absl::StrCat("prterun-gpu-a01-", port_.id(), "@0.0;tcp4://127.0.0.1:5");
  for (const int rank : {0, 1}) Start(Work(), OpenMpi(rank, "PMIX_SERVER_URI41", uri));
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, AnUnknownUriIsShownWithTheRemedyAndTheRemedyWorks) {
  const auto environment = [](int rank) { return OpenMpi(rank, "PMIX_SERVER_URI41", "quic://x"); };
  ExpectFailure(Start(Work(), environment(0)),
                AllOf(HasSubstr("PMIX_SERVER_URI41"), HasSubstr("quic://x"),
                      HasSubstr("MUSTER_COORDINATOR")));
  workers_.clear();
  for (const int rank : {0, 1}) {
    Start(Work(), With(environment(rank), {{"MUSTER_COORDINATOR", port_.address()}}));
  }
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, AProxyIsNeverUsedAndIsMentionedOnce) {
  ASSERT_OK_AND_ASSIGN(const UniqueFd proxy, ListenTcp({"127.0.0.1", 0}));
  const std::string url = "http://me:secret@" + LocalAddress(proxy.get())->host_port().ToString();
  for (const int rank : {0, 1}) {
    StartRank(rank, 2, Work(),
              {{"http_proxy", url},
               {"https_proxy", url},
               {"grpc_proxy", url},
               {"MUSTER_COORDINATOR", absl::StrCat("localhost:", port_.number())}});
  }
  ExpectAllToSucceed(2);
  EXPECT_FALSE(AcceptTcp(proxy.get())->valid());
  for (const Process& worker : workers_) {
    EXPECT_EQ(Occurrences(worker.err(), "grpc_proxy, http_proxy, https_proxy"), 1) << worker.err();
    EXPECT_THAT(worker.err(), Not(HasSubstr("secret")));
  }
}

TEST_P(StartupTest, FiftyRunsShareOnePortWhileEphemeralPortsAreInDemand) {
  const std::jthread rival([](const std::stop_token& stop) {
    std::deque<UniqueFd> held;
    while (!stop.stop_requested()) {
      if (auto socket = ListenTcp({"127.0.0.1", 0}); socket.ok())
        held.push_back(*std::move(socket));
      if (held.size() > 200) held.pop_front();
      absl::SleepFor(absl::Microseconds(200));
    }
  });
  for (int run = 0; run < 50 && !HasFailure(); ++run) {
    for (const int rank : {1, 0}) StartRank(rank, 2, Work());
    ExpectAllToSucceed(2);
    workers_.clear();
  }
}

TEST_P(StartupTest, RanksMayStartInAnyOrderAndTheMissingAreNamedMeanwhile) {
  ASSERT_TRUE(StartRank(1, 3, Work()).AwaitErr("waiting for rank 0"));
  Process& host = StartRank(0, 3, Work());
  ASSERT_TRUE(AwaitConnected(2));
  ASSERT_TRUE(host.AwaitErr("waiting for rank 2")) << host.err();
  Process status({MUSTER_CLI_PATH, "status", port_.address()});
  ExpectSuccess(status, "waiting for rank 2");

  StartRank(2, 3, Work());
  ExpectAllToSucceed(3);
}

TEST_P(StartupTest, AProvidedCoordinatorMayStartLast) {
  for (const int rank : {0, 1}) {
    Start(Work(), {{"MUSTER_RANK", absl::StrCat(rank)},
                   {"MUSTER_WORLD_SIZE", "2"},
                   {"MUSTER_COORDINATOR", port_.address()}});
  }
  ASSERT_TRUE(workers_.front().AwaitErr(port_.address()));
  const Process serve({MUSTER_CLI_PATH, "serve", "--bind", port_.address(), "--nodes", "2",
                       "--heartbeat-timeout", "10m"});
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, TheDeadlineNamesWhoIsMissing) {
  ExpectFailure(StartRank(1, 4, "timeout=200ms " + Work()),
                AllOf(HasSubstr("DEADLINE"), HasSubstr("rank 0"), HasSubstr("200ms")));
  // A replica is told who is missing after some seconds.
  ExpectFailure(StartRank(0, 4, (uses_job() ? "timeout=3s " : "timeout=10s ") + Work()),
                testing::ContainsRegex("DEADLINE[^\n]*ranks 1-3"));
}

TEST_P(StartupTest, ARankThatIsKilledDuringStartUpCanBeStartedAgain) {
  Process& victim = StartRank(1, 4, Work());
  for (const int rank : {0, 2}) StartRank(rank, 4, Work());
  ASSERT_TRUE(AwaitConnected(3));
  victim.Signal(SIGKILL);
  workers_.pop_front();
  ASSERT_TRUE(AwaitConnected(2));
  StartRank(1, 4, Work());
  ASSERT_TRUE(AwaitConnected(3));
  StartRank(3, 4, Work());
  ExpectAllToSucceed(4);
}

TEST_P(StartupTest, EvenTheHostCanBeStartedAgainDuringStartUp) {
  for (const int rank : {0, 1, 2}) StartRank(rank, 4, Work());
  ASSERT_TRUE(AwaitConnected(3));
  workers_.pop_front();
  for (const int rank : {0, 3}) StartRank(rank, 4, Work());
  ExpectAllToSucceed(4);
}

TEST_P(StartupTest, AStoppedRankThatWakesAfterItsRestartIsAloneRefused) {
  Process& sleeper = StartRank(1, 4, Work());
  for (const int rank : {0, 2}) StartRank(rank, 4, Work());
  ASSERT_TRUE(AwaitConnected(3));
  sleeper.Signal(SIGSTOP);
  // Once one of two successors has displaced the other, the sleeper is surely displaced too.
  Process& first = StartRank(1, 4, Work());
  Process& second = StartRank(1, 4, Work());
  const auto refused = [](const Process& worker) {
    return Occurrences(worker.err(), "error:") > 0;
  };
  ASSERT_TRUE(Eventually([&] { return refused(first) || refused(second); }));
  sleeper.Signal(SIGCONT);
  ExpectFailure(sleeper, HasSubstr("rank 1"));

  Process& last = StartRank(3, 4, Work());
  for (Process* worker : {&workers_[1], &workers_[2], refused(first) ? &second : &first, &last}) {
    ExpectSuccess(*worker, Result(4));
  }
}

TEST_P(StartupTest, TwoJobsOnTwoPortsGetTheirOwnResults) {
  const ReservedPort other;
  for (const int rank : {0, 1}) {
    StartRank(rank, 2, Work(1));
    Start(Work(2), SlurmEnvironment(other.id(), rank, 2));
  }
  for (int i = 0; i < 4; ++i) ExpectSuccess(workers_[i], Result(2, 1 + i % 2));
}

TEST_P(StartupTest, ASecondJobOnThePortFailsAtOnceAndTakesNoPlaceInTheFirst) {
  for (const char* token : {"", "the user's one token"}) {
    Process& host = StartRank(0, 2, Work(), {{"MUSTER_TOKEN", token}});
    ASSERT_TRUE(
        Eventually([&] { return Probe(*HostPort::Parse(port_.address()), kWaitTimeout).ok(); }));
    for (const int rank : {0, 1}) {
      const auto second = SlurmEnvironment(port_.id() + 4096, rank, 2);
      ExpectFailure(Start(Work(2), With(second, {{"MUSTER_TOKEN", token}})),
                    AllOf(HasSubstr(absl::StrCat(":", port_.number())),
                          HasSubstr("MUSTER_COORDINATOR=:PORT")));
    }
    ExpectSuccess(StartRank(1, 2, Work(), {{"MUSTER_TOKEN", token}}), Result(2));
    ExpectSuccess(host, Result(2));
  }
}

TEST_P(StartupTest, APortThatAnotherProgramHasIsNamed) {
  ASSERT_OK_AND_ASSIGN(const UniqueFd other, ListenTcp(*HostPort::Parse(port_.address())));
  ExpectFailure(StartRank(0, 2, Work()), AllOf(HasSubstr(absl::StrCat(":", port_.number())),
                                               HasSubstr("MUSTER_COORDINATOR=:PORT")));
}

TEST_P(StartupTest, AStandaloneCoordinatorOnThePortIsUsedUnlessHostingIsDemanded) {
  ASSERT_OK_AND_ASSIGN(const auto service,
                       CoordinationService::Start({.bind_address = port_.address(),
                                                   .node_count = 2,
                                                   .token = "secret",
                                                   .heartbeat_timeout = absl::Minutes(10)}));
  for (const int rank : {0, 1}) {
    ExpectFailure(
        StartRank(rank, 2, Work(), {{"MUSTER_TOKEN", "secret"}, {"MUSTER_HOSTING", "Hosted"}}),
        HasSubstr("MUSTER_COORDINATOR=:PORT"));
  }
  workers_.clear();
  for (const int rank : {0, 1}) {
    StartRank(rank, 2, Work(), {{"MUSTER_TOKEN", "secret"}});
  }
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, ABindAddressMakesRankZeroHostUnderMustersOwnVariables) {
  for (const int rank : {0, 1}) {
    Start(Work(), {{"MUSTER_RANK", absl::StrCat(rank)},
                   {"MUSTER_WORLD_SIZE", "2"},
                   {"MUSTER_COORDINATOR", port_.address()},
                   {"MUSTER_COORDINATOR_BIND_ADDRESS", rank == 0 ? " 127.0.0.1 " : ""}});
  }
  ExpectAllToSucceed(2);
}

TEST_P(StartupTest, ListensOnIpv4WhereThereIsNoIpv6) {
  for (const int rank : {0, 1}) {
    StartRank(rank, 2, "no-ipv6 " + Work(), {{"SLURM_STEP_NUM_NODES", "2"}});
    if (rank != 0) continue;
    const HostPort another_of_loopback = {"127.0.0.2", PortOf(port_.address())};
    EXPECT_TRUE(Eventually([&] { return Probe(another_of_loopback, kWaitTimeout).ok(); }));
  }
  ExpectAllToSucceed(2);
  if (!workers_.front().out().starts_with("no IPv6")) GTEST_SKIP() << "seccomp is not available";
}

TEST_P(StartupTest, RunsUnderMusterRun) {
  Process& run =
      Start(Work(), {}, {MUSTER_CLI_PATH, "run", "-n", "3", "--heartbeat-timeout", "10m", "--"});
  EXPECT_EQ(run.Wait(), 0) << run.err();
  EXPECT_EQ(Occurrences(run.out(), Result(3)), 3) << run.out();
}

INSTANTIATE_TEST_SUITE_P(, StartupTest, testing::Values(Api::kJob, Api::kReplica), ApiName);

}  // namespace
}  // namespace muster::test
