// Jobs on two hosts. Each is a set of namespaces with its own name, /etc/hosts and network, and
// they are connected to each other and to nothing else.

#include <filesystem>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "worker/launched_job.h"

namespace muster::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Host 0 is "node1" at 192.0.2.1, and host 1 is "node2" at 192.0.2.2.
class HostsTest : public EitherApiTest {
 protected:
  void SetUp() override {
    WriteFile(dir_ / "nsswitch.conf", "hosts: files\n");
    for (const int host : {0, 1}) {
      SetNames(host, "");
      Process& holder = holders_.emplace_back(HolderCommand(host));
      if (!holder.AwaitOut("ready")) {
        holder.Wait();
        GTEST_SKIP() << "cannot make namespaces: " << holder.err();
      }
    }
    Process cable(On(0, {"sh", "-ec",
                         absl::StrCat(kPath, "ip link add eth0 type veth peer name eth0 netns ",
                                      holders_[1].pid())}));
    if (cable.Wait() != 0) GTEST_SKIP() << "cannot connect namespaces: " << cable.err();
    for (const int host : {0, 1}) {
      Configure(host, absl::StrCat("ip addr add 192.0.2.", host + 1,
                                   "/24 dev eth0; ip link set eth0 up"));
    }
  }

  void SetNames(int host, const std::string& lines) const {
    WriteFile(HostsFile(host), "127.0.0.1 localhost\n" + lines);
  }

  void Configure(int host, const std::string& script) const {
    Process shell(On(host, {"sh", "-ec", kPath + script}));
    ASSERT_EQ(shell.Wait(), 0) << shell.err();
  }

  std::vector<std::string> On(int host, std::vector<std::string> command = {}) const {
    command.insert(
        command.begin(),
        {"nsenter", "--target", absl::StrCat(holders_[host].pid()), "--user", "--net", "--uts",
         "--mount", "--preserve-credentials", "--wd=" + std::filesystem::current_path().string()});
    return command;
  }

  // Four ranks that alternate between the hosts, so that each host both dials and is dialled.
  void StartUnderSlurm(int host_of_rank_zero = 0, const Process::Environment& changes = {}) {
    for (int rank = 0; rank < 4; ++rank) {
      const int host = (rank + host_of_rank_zero) % 2;
      const Process::Environment placed = {{"SLURM_STEP_NODELIST", "node[1-2]"},
                                           {"SLURM_STEP_NUM_NODES", "2"},
                                           {"SLURM_NODEID", absl::StrCat(host)},
                                           {"SLURM_LOCALID", absl::StrCat(rank / 2)}};
      Start(Work(), With(With(SlurmEnvironment(7, rank, 4), placed), changes), On(host));
    }
  }

  Process& StartUnderOpenMpi4(int rank, int host, const std::string& addresses) {
    return Start(Work(),
                 {{"OMPI_COMM_WORLD_RANK", absl::StrCat(rank)},
                  {"OMPI_COMM_WORLD_SIZE", "4"},
                  {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                  {"OMPI_MCA_orte_hnp_uri", "65536.0;tcp://" + addresses + ":42979"}},
                 On(host));
  }

 private:
  static constexpr const char* kPath = "PATH=$PATH:/usr/sbin:/sbin; ";

  std::string HostsFile(int host) const { return dir_ / absl::StrCat("hosts", host); }

  // The process that keeps a host's namespaces. Both are in the first one's user namespace.
  std::vector<std::string> HolderCommand(int host) const {
    std::vector<std::string> command = {"unshare", "--map-root-user"};
    if (host > 0) {
      command = {"nsenter",
                 "--target",
                 absl::StrCat(holders_[0].pid()),
                 "--user",
                 "--preserve-credentials",
                 "unshare"};
    }
    const std::string script = absl::StrFormat(
        "%s hostname node%d; ip link set lo up; mount --bind '%s' /etc/hosts; "
        "mount --bind '%s' /etc/nsswitch.conf; echo ready; exec sleep 300",
        kPath, host + 1, HostsFile(host), dir_ / "nsswitch.conf");
    command.insert(command.end(), {"--net", "--uts", "--mount", "sh", "-ec", script});
    return command;
  }

  std::deque<Process> holders_;
};

TEST_P(HostsTest, NamesThatLeadToLoopbackAreNotOfferedToOtherHosts) {
  SetNames(0, "127.0.1.1 node1\n");
  SetNames(1, "127.0.1.1 node2\n192.0.2.1 node1\n");
  StartUnderSlurm();
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, AHostNeedNotKnowItsOwnName) {
  SetNames(1, "192.0.2.1 node1\n");
  StartUnderSlurm();
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, RankZeroNeedNotBeOnSlurmsFirstNode) {
  SetNames(1, "192.0.2.1 node1\n");
  StartUnderSlurm(/*host_of_rank_zero=*/1);
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, TheCoordinatorsNameMayResolveLate) {
  StartUnderSlurm(0, {{"MUSTER_COORDINATOR", "pod-0.training:7000"}});
  for (Process& worker : workers_) ASSERT_TRUE(worker.AwaitErr("pod-0.training"));
  for (const int host : {0, 1}) SetNames(host, "192.0.2.1 pod-0.training\n");
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, RunsOverIpv6) {
  if (!std::filesystem::exists("/proc/net/if_inet6")) GTEST_SKIP() << "this kernel has no IPv6";
  for (const int host : {0, 1}) {
    Configure(host, absl::StrCat("ip addr add 2001:db8::", host + 1, "/64 dev eth0 nodad"));
  }
  StartUnderSlurm(0, {{"MUSTER_COORDINATOR", "[2001:db8::1]:7000"}});
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, AnAddressThatEveryHostHasIsPassedOver) {
  for (const int host : {0, 1}) Configure(host, "ip addr add 198.51.100.1/32 dev lo");
  for (int rank = 0; rank < 4; ++rank) StartUnderOpenMpi4(rank, rank % 2, "198.51.100.1,192.0.2.1");
  ExpectAllToSucceed(4);
}

TEST_P(HostsTest, RankZeroAwayFromMpirunFailsAtOnceWithTheRemedy) {
  ExpectFailure(StartUnderOpenMpi4(0, 1, "192.0.2.1"),
                AllOf(HasSubstr("192.0.2.1"), HasSubstr("MUSTER_COORDINATOR")));
}

INSTANTIATE_TEST_SUITE_P(, HostsTest, testing::Values(Api::kJob, Api::kReplica), ApiName);

}  // namespace
}  // namespace muster::test
