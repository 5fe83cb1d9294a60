#include <cstddef>
#include <cstdint>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "muster/communicator.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::HasSubstr;

// Far more than a link holds.
constexpr std::size_t kLarge = 8'000'000;

class MessageTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, MessageTest, AllLinks(), LinksName);

TEST_P(MessageTest, MessagesArriveInOrderAndLeaveTheCollectivesInStep) {
  World world = Connected(3, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    for (std::int32_t round = 0; round < 12; ++round) {
      const std::vector<std::int32_t> message(round % 4 == 3 ? 300'000 : round, round);
      std::vector<std::int32_t> received(message.size());
      if (comm.rank() == 2) MUSTER_RETURN_IF_ERROR(comm.Send(message, 0));
      if (comm.rank() == 0) {
        MUSTER_RETURN_IF_ERROR(comm.Receive(received, 2));
        EXPECT_TRUE(received == message);
      }
      if (round % 5 == 0) MUSTER_RETURN_IF_ERROR(SumOnes(comm, 10));
    }
    return absl::OkStatus();
  }));
}

TEST_P(MessageTest, ASendReceiveMeetsASendAndAReceiveInEitherOrder) {
  World world = Connected(2, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    const std::vector<float> own(kLarge / 4, static_cast<float>(comm.rank()));
    for (const bool sends_first : {true, false}) {
      std::vector<float> other(own.size(), -1);
      if (comm.rank() == 0) {
        MUSTER_RETURN_IF_ERROR(comm.SendReceive(own, 1, other, 1));
      } else {
        MUSTER_RETURN_IF_ERROR(sends_first ? comm.Send(own, 0) : comm.Receive(other, 0));
        MUSTER_RETURN_IF_ERROR(sends_first ? comm.Receive(other, 0) : comm.Send(own, 0));
      }
      EXPECT_EQ(other.back(), 1 - comm.rank());
    }
    return absl::OkStatus();
  }));
}

TEST_P(MessageTest, ARankMayLeaveAfterItsLastMessageWhileOthersGoOn) {
  World world = Connected(3, GetParam());
  std::vector<double> value = {5};
  ASSERT_OK(world.communicator(2).Send(value, 0));
  world.Destroy(2);
  Pending receiving([&] {
    MUSTER_RETURN_IF_ERROR(world.communicator(0).Receive(std::vector<float>(1), 1));
    value = {0};
    return world.communicator(0).Receive(value, 2);
  });
  receiving.AwaitSleep();
  EXPECT_OK(world.communicator(1).Send(std::vector<float>(1), 0));
  EXPECT_OK(receiving.Get());
  EXPECT_EQ(value[0], 5);
  EXPECT_THAT(world.communicator(0).Receive(value, 2),
              StatusIs(StatusCode::kUnavailable, HasSubstr("without making this call")));
}

TEST_P(MessageTest, AnotherLengthIsOutOfStepForTheReceiverAndThenForTheSender) {
  World world = Connected(2, GetParam());
  EXPECT_THAT(world.Run([](Communicator& comm) {
    if (comm.rank() == 1) return comm.Receive(std::vector<float>(4), 0);
    MUSTER_RETURN_IF_ERROR(comm.Send(std::vector<float>(3), 1));
    return comm.Barrier();
  }),
              Each(OutOfStep("send #0 (3 f32 to rank 1)", "receive #0 (4 f32 from rank 0)")));
}

TEST_P(MessageTest, TwoRanksThatWaitForEachOtherAreOutOfStepWithoutATimeout) {
  EXPECT_THAT(Connected(2, GetParam()).Run([](Communicator& comm) {
    return comm.Receive(std::vector<float>(1), 1 - comm.rank());
  }),
              Each(OutOfStep("from rank 0", "from rank 1")));
  EXPECT_THAT(Connected(2, GetParam()).Run([](Communicator& comm) {
    return comm.Send(std::vector<float>(kLarge), 1 - comm.rank());
  }),
              Each(OutOfStep("to rank 0", "to rank 1")));
}

TEST_P(MessageTest, AReceiveFromARankThatWaitsInACollectiveIsOutOfStep) {
  // In the larger world, ranks 0 and 5 have no link at first.
  for (const int size : {6, 12}) {
    EXPECT_THAT(Connected(size, GetParam()).Run([](Communicator& comm) {
      return comm.rank() == 0 ? comm.Receive(std::vector<float>(1), 5) : comm.Barrier();
    }),
                Each(OutOfStep("receive #0", "barrier #1")));
  }
}

TEST_P(MessageTest, ATimeoutFollowsAChainOfReceivesToTheSilentRank) {
  World world = Connected(5, GetParam());
  const auto receive = [&world](int rank) {
    return world.communicator(rank).Receive(std::vector<float>(1), rank + 1);
  };
  Pending third([&] { return receive(3); });
  Pending second([&] { return receive(2); });
  third.AwaitSleep();
  second.AwaitSleep();
  world.communicator(1).set_timeout(absl::Milliseconds(20));
  // Rank 0 is silent too, but nobody waits for it.
  EXPECT_THAT((std::vector{receive(1), second.Get(), third.Get()}), Each(Blames(4)));
}

TEST_P(MessageTest, ASendToARankThatIsKnownToHaveLeftFails) {
  World world = Connected(3, GetParam());
  world.Destroy(1);
  Pending receive([&world] { return world.communicator(0).Receive(std::vector<float>(1), 2); });
  receive.AwaitSleep();
  ASSERT_OK(world.communicator(2).Send(std::vector<float>(1), 0));
  ASSERT_OK(receive.Get());
  EXPECT_THAT(world.communicator(0).Send(std::vector<float>(1), 1), Blames(1));
}

}  // namespace
}  // namespace muster::test
