// A large communicator opens most links only when a call needs them.

#include <cstddef>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "muster/communicator.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::Each;

class LateLinkTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, LateLinkTest, AllLinks(), LinksName);

TEST_P(LateLinkTest, ReductionsOfAnySizeNeedOnlyTheLinksOfNeighbours) {
  constexpr std::size_t kRanks = 32;
  constexpr std::size_t kNeighbours = 9;  // 1, 2, 4 and 8 away in both directions, and 16.
  const std::size_t before = OpenFiles().size();
  World world = Connected(kRanks, GetParam());
  for (const std::size_t count : {1, 3'000, 1'100'000}) {
    ASSERT_ALL_OK(world.Run([count](Communicator& comm) { return SumOnes(comm, count); }));
  }
  const std::size_t linked = OpenFiles().size();
  EXPECT_LE(linked - before, kRanks * ((2 * kNeighbours) + 5));

  ASSERT_TRUE(KeepsTheContract(world, {.operation = Operation::kVariableAllToAll, .count = 99}));
  EXPECT_GE(OpenFiles().size() - linked, kRanks * (kRanks - 1 - kNeighbours) - kRanks);
}

TEST_P(LateLinkTest, ALinkIsOfTheKindThatWasForetoldAndNeedsNoListener) {
  World world = Connected(12, GetParam());
  for (int rank = 0; rank < world.size(); ++rank) world.listener(rank) = Listener::Bind({}).value();
  EXPECT_EQ(world.communicator(0).transport_to(5),
            GetParam() == Links::kShm ? Transport::kSharedMemory : Transport::kTcp);
  EXPECT_TRUE(KeepsTheContract(world, {.operation = Operation::kSend, .count = 9, .root = 4}));
}

TEST_P(LateLinkTest, ALinkThatIsSlowToOpenHoldsUpNoOther) {
  // Rank 6 sends only after rank 3 has received from rank 0, and none of them are neighbours.
  World world = Connected(12, GetParam());
  const std::vector<float> message = {1};
  EXPECT_ALL_OK(world.Run([&message](Communicator& comm) {
    std::vector<float> received(1);
    if (comm.rank() == 0) return comm.SendReceive(message, 3, received, 6);
    if (comm.rank() != 3 && comm.rank() != 6) return absl::OkStatus();
    MUSTER_RETURN_IF_ERROR(comm.Receive(received, comm.rank() - 3));
    return comm.Send(message, (comm.rank() + 3) % 9);
  }));
}

TEST_P(LateLinkTest, EitherEndSeesThatTheOtherIsGoneBeforeThereWasALink) {
  for (const auto& [waiting, gone] : {std::pair(0, 5), std::pair(5, 0)}) {
    World world = Connected(12, GetParam());
    Pending receive([&world, from = gone, rank = waiting] {
      return world.communicator(rank).Receive(std::vector<float>(1), from);
    });
    receive.AwaitSleep();
    world.Destroy(gone);
    world.listener(gone) = Listener::Bind({}).value();
    EXPECT_THAT(receive.Get(), Blames(gone));
  }
}

TEST_P(LateLinkTest, RanksThatAreNoNeighboursOfOneThatNeverConnectsNameItToo) {
  World world(16, GetParam());
  // Those who cannot see rank 15 would time out first, if they did not hear that others still wait.
  for (int rank = 0; rank < 15; ++rank) {
    world.options(rank).timeout = absl::Seconds(AreNeighbours(16, rank, 15) ? 2 : 1.5);
  }
  EXPECT_THAT(OnThreads(15, [&world](int rank) { return world.Connect(rank); }), Each(Blames(15)));
}

TEST_P(LateLinkTest, EveryRankNamesOneThatHasAnotherToken) {
  World world(12, GetParam());
  world.options(0).token = "another";
  world.options(0).cancellation = Cancellation::Create().value();
  Pending stranger([&world] { return world.Connect(0); });
  EXPECT_THAT(OnThreads(11, [&world](int i) { return world.Connect(i + 1); }), Each(Blames(0)));
  world.options(0).cancellation->Cancel(absl::CancelledError());
  EXPECT_THAT(stranger.Get(), testing::Not(absl::OkStatus()));
}

TEST(SharedListenerTest, ConnectingWithAnotherTokenTurnsAwayNoCallerOfALiveCommunicator) {
  World world = Connected(12, Links::kTcp);
  const auto connect_pair = [&world](int rank) {
    Communicator::Options options =
        OptionsFor(rank, {world.address(0), world.address(1)}, Links::kTcp);
    options.token = "another";
    return Communicator::Connect(&world.listener(rank), options).status();
  };
  Pending first([&] { return connect_pair(0); });
  first.AwaitSleep();
  Pending send([&] { return world.communicator(5).Send(std::vector<float>(1), 0); });
  for (int look = 0; look < 20; ++look) send.AwaitSleep();
  EXPECT_THAT((std::vector{connect_pair(1), first.Get()}), Each(absl::OkStatus()));
  EXPECT_OK(world.communicator(0).Receive(std::vector<float>(1), 5));
  EXPECT_OK(send.Get());
}

TEST(SharedListenerTest, TwoCommunicatorsOfOneGenerationOnOneListenerKeepTheirLinksApart) {
  World world = Connected(10, Links::kTcp);
  EXPECT_ALL_OK(OnThreads(world.size(), [&world](int rank) {
    MUSTER_ASSIGN_OR_RETURN(Communicator second,
                            Communicator::Connect(&world.listener(rank), world.options(rank)));
    const Work work = second.Async(
        Prepare({.operation = Operation::kVariableAllToAll, .count = 90, .seed = 1}, 10));
    MUSTER_RETURN_IF_ERROR(Prepare({.operation = Operation::kVariableAllToAll, .count = 90},
                                   10)(world.communicator(rank)));
    return work.Wait();
  }));
}

TEST(SharedListenerTest, AWaitingRankLeavesACallerWithAnotherTokenForItsNextCommunicator) {
  World world = Connected(9, Links::kTcp);
  const auto connect_pair = [&world](int rank) {
    Communicator::Options options =
        OptionsFor(rank, {world.address(0), world.address(1)}, Links::kTcp);
    options.token = "another";
    return Communicator::Connect(&world.listener(rank), options).status();
  };
  Pending first([&] {
    MUSTER_RETURN_IF_ERROR(world.communicator(0).Receive(std::vector<float>(1), 2));
    return connect_pair(0);
  });
  first.AwaitSleep();
  Pending early([&] { return connect_pair(1); });
  for (int look = 0; look < 20; ++look) early.AwaitSleep();
  EXPECT_OK(world.communicator(2).Send(std::vector<float>(1), 0));
  EXPECT_THAT((std::vector{first.Get(), early.Get()}), Each(absl::OkStatus()));
}

}  // namespace
}  // namespace muster::test
