// One rank is played by the test, through real authenticated links, and breaks the protocol.

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>

#include "collective/algorithms/cost_model.h"
#include "collective/algorithms/topology.h"
#include "collective/transport/connect.h"
#include "collective/transport/frame.h"
#include "muster/shared_array.h"
#include "net/byte_order.h"
#include "support/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;

// Connects as `rank`, and takes part in the first call.
std::vector<Channels> Impersonate(World& world, int rank) {
  const Settings settings = Settings::From(world.options(rank)).value();
  std::vector<Channels> peers = ConnectLinks(&world.listener(rank), settings).value();
  std::array<std::byte, 24> info = {};
  StoreLittleEndian(info.data(), OwnLocation().machine);
  info[16] = static_cast<std::byte>(world.options(rank).transport == Transport::kTcp ? rank : 0);
  info[22] = static_cast<std::byte>(world.options(rank).algorithm);
  for (const Channels& peer : peers) {
    EXPECT_EQ(peer.link->Send({Call(), 0}, info), Io::kDone);
  }
  return peers;
}

class HostilePeerTest : public testing::TestWithParam<Links> {
 protected:
  void SetUp() override {
    Pending connecting([this] { return world_.Connect(0); });
    peers_ = Impersonate(world_, 1);
    ASSERT_OK(connecting.Get());
  }

  void Send(const FrameHeader& header, std::span<const std::byte> payload = {}) {
    ASSERT_TRUE(Eventually([&] { return peers_[0].link->Send(header, payload) == Io::kDone; }));
  }

  Communicator& honest() { return world_.communicator(0); }
  const Channels& peer() const { return peers_[0]; }
  int control() const { return peers_[0].control->fd(); }

 private:
  World world_{2, GetParam()};
  std::vector<Channels> peers_;
};
INSTANTIATE_TEST_SUITE_P(, HostilePeerTest, testing::Values(Links::kTcp, Links::kShm), LinksName);

class HostileOfferTest : public HostilePeerTest {
 protected:
  absl::Status AllreduceWith(const UniqueFd& heap, std::uint64_t offset) {
    if (heap.valid()) {
      EXPECT_TRUE(peer().control->SendHeap(heap));
    }
    const Call call = {.number = 1,
                       .operation = Operation::kAllreduce,
                       .type = DataType::kFloat32,
                       .count = kBytes / sizeof(float)};
    peer().link->Offer({call, 0}, {offset, true});
    return honest().Allreduce(SharedArray<float>::Create(call.count).value());
  }

  static auto Refused() {
    return AllOf(StatusIs(StatusCode::kDataLoss, HasSubstr("offered a shared array")), Blames(1));
  }

  static constexpr std::size_t kBytes = 8192;
  const UniqueFd heap_ = CreateSegmentFile(2 * kBytes).value();
};
INSTANTIATE_TEST_SUITE_P(, HostileOfferTest, testing::Values(Links::kShm), LinksName);

TEST_P(HostileOfferTest, NeedsAFile) { EXPECT_THAT(AllreduceWith({}, 0), Refused()); }
TEST_P(HostileOfferTest, MustBeAligned) { EXPECT_THAT(AllreduceWith(heap_, 1), Refused()); }
TEST_P(HostileOfferTest, MustEndInItsFile) {
  EXPECT_THAT(AllreduceWith(heap_, kBytes + 4), Refused());
}
TEST_P(HostileOfferTest, MayNotWrapAround) {
  EXPECT_THAT(AllreduceWith(heap_, UINT64_MAX - 3), Refused());
}
TEST_P(HostileOfferTest, NeedsAFileThatCannotShrink) {
  const UniqueFd unsealed(memfd_create("unsealed", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), kBytes), 0);
  EXPECT_THAT(AllreduceWith(unsealed, 0), Refused());
}

TEST_P(HostilePeerTest, AnotherCallNumberIsOutOfStep) {
  Send({{.number = 9, .operation = Operation::kBarrier}, 0});
  EXPECT_THAT(honest().Barrier(), StatusIs(StatusCode::kFailedPrecondition,
                                           AllOf(HasSubstr("out of step"), HasSubstr("barrier #1"),
                                                 HasSubstr("barrier #9"))));
}

TEST_P(HostilePeerTest, AHeaderOfGarbageIsMalformed) {
  FrameHeader garbage;
  std::fill_n(garbage.data(), FrameHeader::kBytes, std::byte{0xa5});
  Send(garbage);
  const absl::Status error = SumOnes(honest(), 1000);
  EXPECT_THAT(error, StatusIs(StatusCode::kDataLoss, HasSubstr("malformed frame")));
  EXPECT_THAT(error, Blames(1));
}

TEST_P(HostilePeerTest, APayloadLengthThatIsNotDueIsMalformed) {
  Send({{.number = 1, .operation = Operation::kBarrier}, 0}, std::array<std::byte, 100>());
  EXPECT_THAT(honest().Barrier(), StatusIs(StatusCode::kDataLoss, HasSubstr("malformed frame")));
}

TEST_P(HostilePeerTest, AnAllgatherAboveTheLimitIsRefused) {
  std::array<std::byte, 8> length = {};
  StoreLittleEndian<std::uint64_t>(length.data(), Communicator::kMaxAllgatherBytes + 1);
  Send({{.number = 1, .operation = Operation::kAllgatherBytes}, length.size()}, length);
  EXPECT_THAT(honest().AllgatherBytes({}),
              StatusIs(StatusCode::kDataLoss, HasSubstr("the limit is 1 GiB")));
}

TEST_P(HostilePeerTest, GarbageOnTheControlChannelCountsAsADeath) {
  const std::string garbage = "\x03" + std::string(3000, '\xff');
  ASSERT_EQ(send(control(), garbage.data(), garbage.size(), MSG_NOSIGNAL), std::ssize(garbage));
  EXPECT_THAT(honest().Barrier(), Blames(1));
}

TEST_P(HostilePeerTest, TheTimeoutMeasuresInactivityNotTheWholeCall) {
  constexpr absl::Duration kTimeout = absl::Seconds(1);
  constexpr int kPieces = 30;
  const Call call = {.number = 1, .operation = Operation::kAllgatherBytes};
  const std::vector<std::byte> piece(Tuning::For(2, LinkKindOf(GetParam())).piece_bytes);
  std::array<std::byte, 8> length = {};
  StoreLittleEndian<std::uint64_t>(length.data(), kPieces * piece.size());
  Send({call, length.size()}, length);

  honest().set_timeout(kTimeout);
  Pending slow([this] { return honest().AllgatherBytes({}).status(); });
  for (int i = 0; i < kPieces; ++i) {
    absl::SleepFor(1.2 * kTimeout / kPieces);
    Send({call, piece.size()}, piece);
  }
  EXPECT_OK(slow.Get());
}

TEST(HalfSentCallTest, ATimeoutNamesTheFrozenRankAndNotOneThatIsWaitingForItToo) {
  World world(3, Links::kShm);
  for (int rank = 0; rank < 3; ++rank) world.options(rank).algorithm = Algorithm::kDirect;
  Pending first([&world] { return world.Connect(0); });
  Pending second([&world] { return world.Connect(1); });
  const std::vector<Channels> peers = Impersonate(world, 2);
  ASSERT_OK(first.Get());
  ASSERT_OK(second.Get());

  // Rank 2 freezes between its two frames. To rank 1, ranks 0 and 2 then look equally late.
  peers[1].link->Send({{.number = 1, .operation = Operation::kBarrier}, 0}, {});
  Pending held_up([&world] { return world.communicator(0).Barrier(); });
  ASSERT_OK(world.communicator(1).Barrier());
  held_up.AwaitSleep();
  world.communicator(1).set_timeout(absl::Milliseconds(10));

  EXPECT_THAT(world.communicator(1).Barrier(), Blames(2));
  EXPECT_THAT(held_up.Get(), Blames(2));
}

// Both ends' mappings of this process's segments.
std::vector<std::span<std::uint32_t>> MappedSegments() {
  std::vector<std::span<std::uint32_t>> segments;
  std::istringstream maps(ReadFile("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);) {
    if (!absl::StrContains(line, "memfd:muster")) continue;
    const std::uintptr_t begin = std::stoull(line, nullptr, 16);
    const std::uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    segments.emplace_back(reinterpret_cast<std::uint32_t*>(begin), (end - begin) / 4);
  }
  return segments;
}

TEST(HostileSegmentTest, AnyContentsOfASegmentEndInAnErrorThatBlamesThePeer) {
  std::mt19937 random(1);
  // Small numbers pass for counts of frames, and large ones would for lengths.
  for (const std::uint32_t mask : {1U, 3U, 3U, 7U, 7U, 0xffU, 0xffffffffU}) {
    World world = Connected(2, Links::kShm);
    const std::vector<std::span<std::uint32_t>> segments = MappedSegments();
    ASSERT_EQ(segments.size(), 2);
    std::ranges::generate(segments[0], [&] { return random() & mask; });
    world.communicator(0).set_timeout(absl::Milliseconds(5));
    EXPECT_THAT(SumOnes(world.communicator(0), 500'000), Blames(1));
  }
}

}  // namespace
}  // namespace muster::test
