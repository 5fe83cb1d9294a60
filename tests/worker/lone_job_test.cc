// A Job in the test's own process: its options, and the rule of one at a time.

#include <array>
#include <filesystem>
#include <future>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "muster/job.h"
#include "net/socket.h"
#include "support/status.h"
#include "support/wait.h"
#include "worker/launched_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::_;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

Detector Always(const std::string& name, int local_rank) {
  return {name, [](const Environment&) { return true; },
          [local_rank](const Environment&, const ExplicitPlacement&) {
            return LauncherReading{.rank = Sourced<std::int64_t>{0, {}},
                                   .world_size = Sourced<std::int64_t>{1, {}},
                                   .local_rank = Sourced<std::int64_t>{local_rank, {}}};
          }};
}

std::vector<SocketAddress> Listeners() {
  std::vector<SocketAddress> addresses;
  std::set<std::filesystem::path> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    // Several descriptors may share one socket. No other host can reach a unix socket.
    if (listens != 0 && LocalAddress(fd)->get()->sa_family != AF_UNIX &&
        sockets.insert(std::filesystem::read_symlink(entry.path())).second) {
      addresses.push_back(LocalAddress(fd).value());
    }
  }
  return addresses;
}

TEST(LoneJobTest, ASecondInitializeIsAnErrorUntilTheFirstJobHasEnded) {
  EXPECT_FALSE(Job::IsInitialized());
  ASSERT_OK_AND_ASSIGN(Job first, Job::Initialize());
  EXPECT_THAT(Job::Initialize(), StatusIs(StatusCode::kFailedPrecondition, HasSubstr("already")));
  EXPECT_TRUE(Job::IsInitialized());
  EXPECT_OK(first.Shutdown());
  EXPECT_FALSE(Job::IsInitialized());
  {
    ASSERT_OK_AND_ASSIGN(const Job second, Job::Initialize());
    EXPECT_OK(first.Shutdown());
    first.Abandon();
    EXPECT_TRUE(Job::IsInitialized());
    EXPECT_OK(second.Barrier("alone", kWaitTimeout));
  }
  EXPECT_FALSE(Job::IsInitialized());
}

TEST(LoneJobTest, OfManyThreadsJustOneInitializes) {
  std::array<std::future<absl::StatusOr<Job>>, 8> attempts;
  for (auto& each : attempts)
    each = std::async(std::launch::async, [] { return Job::Initialize(); });
  for (auto& each : attempts) each.wait();
  int successes = 0;
  for (auto& each : attempts) successes += each.get().ok() ? 1 : 0;
  EXPECT_EQ(successes, 1);
}

TEST(LoneJobTest, EndingItEndsOtherThreadsCallsButNotItsCommunicators) {
  for (const bool abandon : {false, true}) {
    ASSERT_OK_AND_ASSIGN(Job job, Job::Initialize());
    ASSERT_OK_AND_ASSIGN(Communicator communicator, job.NewCommunicator());
    const Store store = job.store();
    auto waiting = std::async(std::launch::async, [&] {
      store.Set("waiting", "").IgnoreError();
      return store.Get("never", absl::Hours(1));
    });
    ASSERT_OK(store.Get("waiting", kWaitTimeout));
    if (abandon) {
      job.Abandon();
    } else {
      EXPECT_OK(job.Shutdown());
    }
    EXPECT_FALSE(waiting.get().ok());
    EXPECT_FALSE(job.Barrier("late", absl::Hours(1)).ok());
    EXPECT_THAT(job.NewCommunicator(), StatusIs(StatusCode::kFailedPrecondition, _));
    EXPECT_EQ(job.world_size(), 1);
    EXPECT_OK(communicator.Barrier());
  }
}

TEST(LoneJobTest, ListensOnNothingButLoopback) {
  const ReservedPort port;
  const std::string everywhere = absl::StrCat("0.0.0.0:", port.number());
  for (const Job::Options& options :
       {Job::Options{}, Job::Options{.coordinator = everywhere, .rank = 0, .world_size = 1}}) {
    ASSERT_OK_AND_ASSIGN(const Job job, Job::Initialize(options));
    ASSERT_OK_AND_ASSIGN(const Communicator communicator, job.NewCommunicator());
    EXPECT_THAT(Listeners(), ElementsAre(testing::Property(&SocketAddress::is_loopback, true)));
  }
}

TEST(LoneJobTest, TheFirstDetectorCountsUnlessOneIsNamed) {
  const auto devices = [](std::optional<std::string> launcher) {
    return Job::Initialize(
               {.detectors = {Always("a", 3), Always("b", 5)}, .launcher = std::move(launcher)})
        .value()
        .local_device_ids();
  };
  EXPECT_THAT(devices(std::nullopt), ElementsAre(3));
  EXPECT_THAT(devices(" B "), ElementsAre(5));
  EXPECT_THAT(devices("none"), ElementsAre(0));
}

TEST(LoneJobTest, ExplicitValuesWin) {
  ASSERT_OK_AND_ASSIGN(const Job job, Job::Initialize({.local_rank = 2,
                                                       .local_device_ids = {{6, 7}},
                                                       .detectors = {Always("a", 3)}}));
  EXPECT_EQ(job.local_rank(), 2);
  EXPECT_THAT(job.local_device_ids(), ElementsAre(6, 7));
}

TEST(LoneJobTest, ABadOptionIsNamedAndLeavesTheProcessFree) {
  const std::vector<std::pair<Job::Options, testing::Matcher<std::string>>> cases = {
      {{.launcher = "pbs"}, AllOf(HasSubstr("\"pbs\""), HasSubstr("slurm"))},
      {{.launcher = "tpu"}, HasSubstr("variables are not set")},
      {{.local_device_ids = {{1, 1}}}, HasSubstr("local_device_ids")},
      {{.local_device_ids = std::vector{-1}}, HasSubstr("local_device_ids")},
      {{.initialization_timeout = absl::ZeroDuration()}, HasSubstr("initialization_timeout")},
      {{.heartbeat_timeout = absl::InfiniteDuration()}, HasSubstr("heartbeat_timeout")},
      {{.bind_address = "host:port"}, HasSubstr("bind_address")},
      {{.coordinator = "http://localhost:1"}, HasSubstr("coordinator")},
      {{.rank = 2, .world_size = 2}, HasSubstr("rank")},
      {{.rank = 1, .world_size = 2}, HasSubstr("MUSTER_COORDINATOR")},
      {{.hosting = Hosting::kProvided}, HasSubstr("MUSTER_COORDINATOR")}};
  for (const auto& [options, message] : cases) {
    EXPECT_THAT(Job::Initialize(options), StatusIs(StatusCode::kInvalidArgument, message));
    EXPECT_FALSE(Job::IsInitialized());
  }
  EXPECT_OK(Job::Initialize());
}

}  // namespace
}  // namespace muster::test
