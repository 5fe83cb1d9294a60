#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <gmock/gmock.h>

#include "base/status.h"
#include "collective/transport/shm_handover.h"
#include "collective/transport/shm_segment.h"
#include "muster/communicator.h"
#include "net/socket.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/temp_dir.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::Not;

// NOLINTBEGIN(concurrency-mt-unsafe): no rank is running.
class LinkVariableTest : public testing::Test {
 protected:
  static void Set(const char* value) { setenv("MUSTER_TRANSPORT", value, 1); }
  static void Set(const char* variable, const char* value) { setenv(variable, value, 1); }
  void TearDown() override {
    for (const char* name : {"MUSTER_TRANSPORT", "MUSTER_ALGORITHM", "MUSTER_CONNECTIONS"})
      unsetenv(name);
  }
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(LinkVariableTest, OverridesOnlyTheAutomaticChoiceInAnyCase) {
  Set(" TCP\r\n");
  EXPECT_EQ(Connected(2, Links::kMixed).communicator(0).transport_to(1), Transport::kTcp);
  EXPECT_EQ(Connected(2, Links::kShm).communicator(0).transport_to(1), Transport::kSharedMemory);
}

TEST_F(LinkVariableTest, SharedMemoryThatCannotBeHadIsAnErrorNotAFallback) {
  Set("Shm");
  World world(2, Links::kMixed);
  world.options(1).memory_domain = 1;
  EXPECT_THAT(world.Connect(),
              Each(StatusIs(StatusCode::kFailedPrecondition, HasSubstr("cannot share memory"))));
}

TEST_F(LinkVariableTest, AnUnknownValueIsShownWithTheKnownOnes) {
  Set("rdma");
  EXPECT_THAT(World(1, Links::kMixed).Connect(0),
              StatusIs(StatusCode::kInvalidArgument,
                       HasSubstr("MUSTER_TRANSPORT is \"rdma\"; set it to tcp, shm")));
}

TEST_F(LinkVariableTest, ChooseTheAlgorithmAndTheNumberOfConnections) {
  const std::size_t before = OpenFiles().size();
  const auto descriptors = [before] {
    World world = Connected(2, Links::kTcp);
    EXPECT_ALL_OK(world.Run([](Communicator& comm) { return SumOnes(comm, 100'000); }));
    return std::pair(OpenFiles().size() - before, LastAlgorithm(world));
  };
  const std::size_t with_one = descriptors().first;
  Set("MUSTER_ALGORITHM", " Log-Scatter\r\n");
  Set("MUSTER_CONNECTIONS", " 4 ");
  EXPECT_EQ(descriptors(), std::pair(with_one + 6, Algorithm::kLogScatter));
}

TEST_F(LinkVariableTest, AnUnknownAlgorithmOrNumberOfConnectionsIsShownWithTheKnownOnes) {
  Set("MUSTER_CONNECTIONS", "17");
  EXPECT_THAT(
      World(1, Links::kTcp).Connect(0),
      StatusIs(StatusCode::kInvalidArgument, HasSubstr("\"17\"; set it to a number from 1 to 16")));
  Set("MUSTER_ALGORITHM", "rung");
  EXPECT_THAT(World(1, Links::kTcp).Connect(0),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("scatter, ring, log")));
}

TEST(ConnectTest, RanksThatDisagreeOnTheAlgorithmOrTheConnectionsAreShownBoth) {
  World algorithms(3, Links::kMixed);
  algorithms.options(2).algorithm = Algorithm::kRing;
  for (const absl::Status& error : algorithms.Connect()) {
    EXPECT_THAT(error.message(), HasSubstr("auto, but rank 2 expects ring"));
  }
  World connections(2, Links::kTcp);
  connections.options(1).connections = 2;
  EXPECT_THAT(connections.Connect(),
              Each(StatusIs(StatusCode::kFailedPrecondition, HasSubstr("tcp with 2 connections"))));
}

TEST(ConnectTest, ClosingItsListenerFreesTheSmallCommunicatorsPortAndItStillSplits) {
  World world = Connected(3, Links::kTcp);
  const HostPort first = {"127.0.0.1", PortOf(world.address(0))};
  const HostPort second = {"127.0.0.1", PortOf(world.address(1))};
  world.listener(0) = Listener::Bind({}).value();
  world.listener(1) = Listener::Bind({}).value();
  ASSERT_OK_AND_ASSIGN(const UniqueFd taken, ListenTcp(first));

  EXPECT_ALL_OK(world.Run([](Communicator& comm) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(Communicator part, comm.Split(0));
    MUSTER_ASSIGN_OR_RETURN(Communicator part_of_part, part.Split(0));
    return SumOnes(part_of_part, 100);
  }));
  EXPECT_OK(ListenTcp(second).status());
}

TEST(ConnectTest, APortThatOnlyALargeCommunicatorKeepsOpenCanBeBoundAgain) {
  World world = Connected(9, Links::kTcp);
  const Listener::Options same = {.port = PortOf(world.address(0))};
  EXPECT_THAT(Listener::Bind(same).status().message(), HasSubstr("in use"));
  world.listener(0) = Listener::Bind({}).value();

  World next(2, Links::kTcp);
  ASSERT_OK_AND_ASSIGN(next.listener(0), Listener::Bind(same));
  EXPECT_THAT(Listener::Bind(same).status().message(), HasSubstr("in use"));
  for (int rank = 0; rank < 2; ++rank) next.options(rank).addresses[0] = next.address(0);
  EXPECT_ALL_OK(next.Connect());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) { return comm.Split(0).status(); }));
}

TEST(ConnectTest, AWorldOfOneOpensNoSocket) {
  const std::map<int, std::string> before = OpenFiles();
  ASSERT_OK_AND_ASSIGN(Communicator alone, Communicator::Connect(nullptr, {.addresses = {""}}));
  EXPECT_OK(SumOnes(alone, 1'000'000));
  EXPECT_OK(alone.Barrier());
  ASSERT_OK_AND_ASSIGN(const auto parts, alone.AllgatherBytes(std::vector{std::byte{5}}));
  EXPECT_EQ(parts, (std::vector<std::vector<std::byte>>{{std::byte{5}}}));
  for (const auto& [fd, target] : OpenFiles()) {
    EXPECT_TRUE(before.contains(fd) || !absl::StartsWith(target, "socket:")) << target;
  }
}

TEST(ConnectTest, NeedsOnlyListenersRanksAddressesAndAToken) {
  World world(3, Links::kTcp);
  EXPECT_ALL_OK(OnThreads(3, [&world](int rank) {
    MUSTER_ASSIGN_OR_RETURN(
        Communicator comm,
        Communicator::Connect(
            &world.listener(rank),
            {.rank = rank, .addresses = world.options(0).addresses, .token = "secret"}));
    EXPECT_EQ(comm.transport_to((rank + 1) % 3), Transport::kSharedMemory);
    return SumOnes(comm, 100);
  }));
}

TEST(ConnectTest, OneCommunicatorMixesSharedMemoryAndTcp) {
  World world = Connected(4, Links::kMixed);
  EXPECT_EQ(world.communicator(2).transport_to(3), Transport::kSharedMemory);
  EXPECT_EQ(world.communicator(2).transport_to(1), Transport::kTcp);
}

TEST(ConnectTest, SegmentsHaveNoFileAndGoWithTheirCommunicator) {
  const std::map<int, std::string> before = OpenFiles();
  {
    const World world = Connected(3, Links::kShm);
    EXPECT_THAT(ReadFile("/proc/self/maps"), HasSubstr("/memfd:muster (deleted)"));
  }
  EXPECT_THAT(ReadFile("/proc/self/maps"), Not(HasSubstr("memfd:muster")));
  EXPECT_EQ(OpenFiles(), before);
}

TEST(ConnectTest, EveryDescriptorIsClosedOnExec) {
  const std::map<int, std::string> before = OpenFiles();
  const World world = Connected(3, Links::kMixed);
  for (const auto& [fd, target] : OpenFiles()) {
    EXPECT_TRUE(before.contains(fd) || fcntl(fd, F_GETFD) == FD_CLOEXEC) << target;
  }
}

TEST(ConnectTest, StrangersAtEveryListenerNeitherFailNorDelayTheStart) {
  World world(3, Links::kMixed);
  std::vector<std::vector<UniqueFd>> strangers(3);
  Pending first([&world] { return world.Connect(0); });
  first.AwaitSleep();
  testing::internal::CaptureStderr();
  for (int rank = 0; rank < 3; ++rank) {
    strangers[rank] = SendStrangers(PortOf(world.address(rank)), 30);
  }
  EXPECT_ALL_OK(OnThreads(2, [&world](int rank) { return world.Connect(rank + 1); }));
  EXPECT_OK(first.Get());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_ALL_OK(world.Run([](Communicator& comm) { return SumOnes(comm, 10); }));
}

TEST(ConnectTest, RanksThatDisagreeOnTheTransportAreAllShownBoth) {
  World world(4, Links::kTcp);
  world.options(1).transport = Transport::kSharedMemory;
  EXPECT_THAT(world.Connect(),
              Each(StatusIs(StatusCode::kFailedPrecondition,
                            AllOf(HasSubstr("transport tcp"), HasSubstr("transport shm")))));
}

TEST(ConnectTest, RanksThatDisagreeOnTheWorldSizeAreShownBothWithoutWaitingForTheExtraRank) {
  World world(3, Links::kTcp);
  world.options(1).addresses.pop_back();
  EXPECT_THAT(OnThreads(2, [&world](int rank) { return world.Connect(rank); }),
              Each(StatusIs(StatusCode::kFailedPrecondition,
                            AllOf(HasSubstr("2 ranks"), HasSubstr("3 ranks")))));
}

TEST(ConnectTest, UnusableOptionsAreNamed) {
  const auto refused = [](const char* part) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(part));
  };
  const std::vector<std::string> one = {""};
  EXPECT_THAT(Communicator::Connect(nullptr, {}), refused("addresses"));
  EXPECT_THAT(Communicator::Connect(nullptr, {.rank = 1, .addresses = one}), refused("rank 1"));
  EXPECT_THAT(Communicator::Connect(nullptr, {.addresses = {"a:1", "b:1"}}), refused("listener"));
  EXPECT_THAT(Communicator::Connect(nullptr, {.addresses = one, .timeout = absl::ZeroDuration()}),
              refused("timeout"));
  EXPECT_THAT(Communicator::Connect(nullptr, {.addresses = one, .rank_names = {1, 2}}),
              refused("rank_names"));
}

TEST(SegmentTest, AFileThatCouldShrinkOrHasAnotherSizeIsRefused) {
  const UniqueFd unsealed(memfd_create("unsealed", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(unsealed.get(), 8192), 0);
  EXPECT_THAT(MapSegment(unsealed, 8192), StatusIs(StatusCode::kDataLoss, HasSubstr("sealed")));

  ASSERT_OK_AND_ASSIGN(const UniqueFd sealed, CreateSegmentFile(4096));
  EXPECT_THAT(MapSegment(sealed, 8192), StatusIs(StatusCode::kDataLoss, HasSubstr("size")));
  EXPECT_NE(ftruncate(sealed.get(), 0), 0);
}

TEST(FdListenerTest, TakesFilesOnlyFromHoldersOfTheWholeAddress) {
  ASSERT_OK_AND_ASSIGN(FdListener fd_listener, FdListener::Open());
  ASSERT_OK_AND_ASSIGN(const UniqueFd file, CreateSegmentFile(4096));
  FdAddress guess = fd_listener.fd_address();
  guess.back() = ~guess.back();
  ASSERT_OK_AND_ASSIGN(const UniqueFd silent, ReachFdListener(guess));
  ASSERT_OK_AND_ASSIGN(const UniqueFd forger, ReachFdListener(guess));
  ASSERT_OK_AND_ASSIGN(const UniqueFd peer, ReachFdListener(fd_listener.fd_address()));
  ASSERT_OK(SendFd(forger, guess, 1, file));
  ASSERT_OK(SendFd(peer, fd_listener.fd_address(), 2, file));

  ASSERT_OK_AND_ASSIGN(const std::vector<ReceivedFd> received_fds, fd_listener.Collect());
  EXPECT_THAT(received_fds, testing::ElementsAre(testing::Field(&ReceivedFd::from, 2)));
}

class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource_, &before_);
    const rlimit lowered = {.rlim_cur = value, .rlim_max = before_.rlim_max};
    EXPECT_EQ(setrlimit(resource_, &lowered), 0);
  }
  LoweredLimit(const LoweredLimit&) = delete;
  LoweredLimit& operator=(const LoweredLimit&) = delete;
  ~LoweredLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_ = {};
};

TEST(SegmentTest, RanksThatMayMakeNoFileSoLargeUseTcp) {
  World world(2, Links::kShm);
  for (const int rank : {0, 1}) world.options(rank).transport = Transport::kAuto;
  const LoweredLimit limit(RLIMIT_FSIZE, 1 << 20);
  EXPECT_THAT(CreateSegmentFile(2 << 20),
              StatusIs(StatusCode::kResourceExhausted, HasSubstr("ulimit -f")));
  ASSERT_THAT(world.Connect(), Each(absl::OkStatus()));
  EXPECT_EQ(world.communicator(0).transport_to(1), Transport::kTcp);
}

TEST(FdListenerTest, AFileForWhichThereIsNoDescriptorIsTheReceiversOwnError) {
  ASSERT_OK_AND_ASSIGN(FdListener fd_listener, FdListener::Open());
  ASSERT_OK_AND_ASSIGN(const SentSegment sent, SendSegment(fd_listener.fd_address(), 1, 4096));
  const int lowest_free = UniqueFd(dup(sent.socket.get())).get();
  absl::Status collected;
  {
    const LoweredLimit limit(RLIMIT_NOFILE, lowest_free + 1);  // The connection takes the last.
    collected = fd_listener.Collect().status();
  }
  EXPECT_THAT(collected, StatusIs(StatusCode::kResourceExhausted, HasSubstr("ulimit -n")));
}

TEST(FdListenerDeathTest, TooManyFilesOnTheirWayAreTheSendersOwnError) {
  const auto deliver_too_many = [] {
    const FdListener fd_listener = FdListener::Open().value();
    const UniqueFd file = CreateSegmentFile(4096).value();
    const UniqueFd socket = ReachFdListener(fd_listener.fd_address()).value();
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0 && setuid(kNobody) != 0) _exit(0);  // Root has no such limit.
    const LoweredLimit limit(RLIMIT_NOFILE, 8);
    absl::Status status;
    while (status.ok()) status = SendFd(socket, fd_listener.fd_address(), 1, file);
    _exit(absl::IsResourceExhausted(status) ? 0 : 1);
  };
  EXPECT_EXIT(deliver_too_many(), testing::ExitedWithCode(0), "");
}

TEST(FdListenerTest, OneThatIsNotOnThisHostIsOutOfReach) {
  const FdAddress elsewhere = FdListener::Open()->fd_address();
  EXPECT_THAT(ReachFdListener(elsewhere),
              StatusIs(StatusCode::kUnavailable, HasSubstr("another host")));
}

}  // namespace
}  // namespace muster::test
