#include "collective/transport/kept_connections.h"

#include <sys/socket.h>

#include <memory>
#include <vector>

#include <gtest/gtest.h>

#include "world.h"

namespace muster::test {
namespace {

// More than the sockets hold, so that a call which fails leaves frames half sent.
constexpr std::size_t kMany = std::size_t{8} << 20U;

class KeptTcpConnections : public testing::TestWithParam<int> {
 protected:
  KeptTcpConnections() {
    for (int rank = 0; rank < world_.size(); ++rank) {
      world_.options(rank).kept = std::make_shared<KeptConnections>();
      world_.options(rank).connections = GetParam();
    }
  }

  // The next communicator, of the first so many ranks.
  void Reconnect(int ranks) {
    for (int rank = 0; rank < world_.size(); ++rank) {
      world_.Destroy(rank);
      ++world_.options(rank).generation;
      world_.options(rank).addresses.resize(ranks);
    }
    ASSERT_ALL_OK(OnThreads(ranks, [&](int rank) { return world_.Connect(rank); }));
    EXPECT_ALL_OK(
        OnThreads(ranks, [&](int rank) { return SumOnes(world_.communicator(rank), 100'000); }));
  }

  KeptConnections& kept(int rank) { return *world_.options(rank).kept; }

  World world_{3, Links::kTcp};
};

TEST_P(KeptTcpConnections, OutliveARankThatLeaves) {
  Reconnect(3);
  Reconnect(2);
  EXPECT_EQ(kept(0).reused(), GetParam());
  EXPECT_EQ(kept(1).reused(), GetParam());
}

TEST_P(KeptTcpConnections, DeliverNoFrameOfACallThatFailed) {
  Reconnect(3);
  std::vector<float> twos(kMany, 2);
  Pending send([&] { return world_.communicator(0).Send(std::span(twos), 1); });
  send.AwaitSleep();
  world_.communicator(0).Abort(absl::CancelledError("the quorum has ended"));
  EXPECT_FALSE(send.Get().ok());
  Reconnect(3);
  // The one that was full may take too long to drain on a busy machine.
  EXPECT_EQ(kept(2).reused(), 2 * GetParam());
}

TEST_P(KeptTcpConnections, AreDialledAnewIfOneEndHasLostThem) {
  Reconnect(3);
  world_.Destroy(1);
  kept(1).TakeAll();
  Reconnect(3);
  EXPECT_EQ(kept(0).reused(), GetParam());
  EXPECT_EQ(kept(1).reused(), 0);
}

TEST_P(KeptTcpConnections, AreDialledAnewIfTheirPathIsDead) {
  Reconnect(2);
  world_.Destroy(1);
  KeptConnections::Table table = kept(1).TakeAll();
  std::vector<Connection> silent;
  std::vector<UniqueFd> far_ends;
  for (std::size_t i = 0; i < table.size(); ++i) {
    std::array<int, 2> ends = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), 0);
    silent.emplace_back(UniqueFd(ends[0]));
    far_ends.emplace_back(ends[1]);
  }
  kept(1).Keep(world_.address(0), world_.options(1).generation, std::move(silent));
  Reconnect(2);
  EXPECT_EQ(kept(0).reused(), 0);
}

INSTANTIATE_TEST_SUITE_P(Connections, KeptTcpConnections, testing::Values(1, 3));

}  // namespace
}  // namespace muster::test
