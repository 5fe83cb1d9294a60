// Ranks of the first release know revision 0 of the protocol, and newer ones must speak it to them.

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <absl/strings/escaping.h>
#include <gmock/gmock.h>

#include "base/status.h"
#include "collective/algorithms/cost_model.h"
#include "collective/algorithms/tuning.h"
#include "collective/group.h"
#include "collective/transport/frame.h"
#include "collective/transport/tcp_link.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::HasSubstr;

absl::Status SumOnesAsGroup(Group& group, std::size_t count) {
  std::vector<float> values(count, 1);
  const Reduction sum = Reduction::InPlace({}, count, reinterpret_cast<std::byte*>(values.data()));
  const Algorithm algorithm = group.all().Choose(sum.AsTask(false));
  MUSTER_RETURN_IF_ERROR(group.engine().Begin(
      {.operation = Operation::kAllreduce, .type = DataType::kFloat32, .count = count}, algorithm));
  MUSTER_RETURN_IF_ERROR(Reduce(group.all(), algorithm, sum));
  return group.engine().Finish();
}

class FirstRevisionTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, FirstRevisionTest, AllLinks(), LinksName);

TEST_P(FirstRevisionTest, OneSuchRankHasAllLinkWithAllAndRefuseTheNewerCalls) {
  for (const int size : {3, 13}) {
    World world(size, GetParam());
    std::unique_ptr<Group> old;
    ASSERT_ALL_OK(OnThreads(size, [&](int rank) {
      if (rank != 1) {
        MUSTER_RETURN_IF_ERROR(world.Connect(rank));
      } else {
        MUSTER_ASSIGN_OR_RETURN(old, world.ConnectGroup(rank, 0));
      }
      for (const std::size_t count : {3, 300'000}) {
        MUSTER_RETURN_IF_ERROR(rank == 1 ? SumOnesAsGroup(*old, count)
                                         : SumOnes(world.communicator(rank), count));
      }
      return absl::OkStatus();
    }));
    EXPECT_EQ(std::ssize(old->engine().peer_table().peers()), size - 1);
    EXPECT_THAT(world.communicator(0).Broadcast(std::vector<float>(1), 0),
                StatusIs(absl::StatusCode::kFailedPrecondition,
                         HasSubstr("a release of Muster that cannot make this broadcast")));
  }
}

TEST(FirstRevisionFormatTest, AHeaderHasTheReleasedBytes) {
  const FrameHeader header({.number = 0x0102,
                            .operation = Operation::kAllreduce,
                            .type = DataType::kInt64,
                            .op = ReduceOp::kMax,
                            .count = 0x0304050607},
                           0x0809);
  EXPECT_EQ(
      absl::BytesToHexString({reinterpret_cast<const char*>(header.data()), FrameHeader::kBytes}),
      "020100000000000007060504030000000103010009080000");
}

TEST(FirstRevisionFormatTest, MessagesAreCutAtTheReleasedSizes) {
  struct Sizes {
    int ranks;
    LinkKind link_kind;
    std::size_t direct;
    std::size_t piece;
  };
  for (const Sizes& sizes : {Sizes{2, LinkKind::kSharedMemory, 131'072, 131'072},
                             Sizes{4, LinkKind::kSharedMemory, 21'845, 65'536},
                             Sizes{8, LinkKind::kSharedMemory, 9'362, 16'384},
                             Sizes{2, LinkKind::kLoopback, 524'288, 524'288},
                             Sizes{3, LinkKind::kLoopback, 98'304, 524'288},
                             Sizes{8, LinkKind::kLoopback, 28'086, 131'072}}) {
    const Topology topology = {.ranks = sizes.ranks, .link_kind = sizes.link_kind, .revision = 0};
    const auto chosen = [&topology](std::size_t bytes) {
      return Choose(topology, {Operation::kAllreduce, bytes}, Algorithm::kRing);
    };
    EXPECT_EQ(chosen(sizes.direct), Algorithm::kDirect);
    EXPECT_EQ(chosen(sizes.direct + 1), Algorithm::kScatter);
    EXPECT_EQ(Tuning::ForFirstRevision(sizes.ranks, sizes.link_kind).piece_bytes, sizes.piece);
    EXPECT_EQ(Tuning::ForFirstRevision(sizes.ranks, sizes.link_kind).depth, 1);
  }
}

TEST(FirstRevisionFrameTest, OnlyLaterRevisionsPadALongPayloadsHeader) {
  for (const auto& [revision, payload, header] :
       {std::array{0, 5000, 24}, {1, 1024, 24}, {1, 1025, 64}}) {
    std::array<int, 2> ends = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const UniqueFd reader(ends[0]);
    std::vector<UniqueFd> sockets;
    sockets.emplace_back(ends[1]);
    ASSERT_EQ(NewTcpLink(std::move(sockets), revision)
                  ->Send({Call(), 0}, std::vector<std::byte>(payload)),
              Io::kDone);
    std::vector<std::byte> bytes(10'000);
    EXPECT_EQ(recv(reader.get(), bytes.data(), bytes.size(), MSG_WAITALL), header + payload);
  }
}

}  // namespace
}  // namespace muster::test
