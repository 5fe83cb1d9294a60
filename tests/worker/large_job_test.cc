// Jobs whose members pass the list of each quorum among themselves.

#include <sys/socket.h>

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/quorum_codec.h"
#include "state/transfer/transfer_stream.h"
#include "support/status.h"
#include "support/wait.h"
#include "worker/replica/member_list.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

// Enough for a tree of three levels.
constexpr int kReplicas = kRelayFanOut + 4;

class LargeJobTest : public testing::TestWithParam<int> {};

TEST_P(LargeJobTest, GoesOnWithoutAMemberAndHealsItsSuccessor) {
  QuorumOptions options = TestJob::WithLongTimeouts(kReplicas);
  options.largest_small_job = 1;
  options.min_replicas = kReplicas - 1;
  const TestJob job(options);
  std::atomic<bool> open = false;
  std::deque<Trainer> others;
  for (int rank = 0; rank < kReplicas; ++rank) {
    if (rank != GetParam()) others.emplace_back(job.OptionsFor(rank), Trainer::PauseAt(10, open));
  }
  EXPECT_FALSE(Trainer(job.OptionsFor(GetParam()), Trainer::CrashAt(5)).Wait().ok());
  ASSERT_TRUE(others.front().AwaitStep(10));
  Trainer successor(job.OptionsFor(GetParam()));
  ASSERT_TRUE(job.AwaitActivity(GetParam(), "following"));
  open = true;

  ExpectUndisturbedResult({&successor});
  for (Trainer& other : others) ExpectUndisturbedResult({&other});
}

INSTANTIATE_TEST_SUITE_P(RootBranchAndLeaf, LargeJobTest, testing::Values(0, 1, kReplicas - 1));

// Rank 4 gets the list from rank 3, which the test plays.
class MemberListTest : public testing::Test {
 protected:
  static std::string Framed(const Quorum& quorum) {
    const std::string list =
        Encode(Announcement{.quorum = std::make_shared<Quorum>(quorum)}).SerializeAsString();
    return HeaderOf(list.size()) + list;
  }

  static std::string HeaderOf(std::uint64_t length) {
    transfer::Header header(1, length);
    return {reinterpret_cast<const char*>(header.bytes().data()), header.bytes().size()};
  }

  absl::StatusOr<std::shared_ptr<const Quorum>> Receive(const std::string& bytes) {
    Listener source = Listener::Bind({.host = "127.0.0.1"}).value();
    Listener own = Listener::Bind({.host = "127.0.0.1"}).value();
    const auto sending = std::async(std::launch::async, [&] {
      const auto sockets = ConnectPeers(source, {.purpose = Purpose::kMemberList,
                                                 .generation = GenerationOf(quorum_),
                                                 .rank = 3,
                                                 .peers = {{.rank = 4}},
                                                 .timeout = kWaitTimeout});
      EXPECT_EQ(send(sockets.value().front().fd(), bytes.data(), bytes.size(), 0), bytes.size());
    });
    const PeerAddresses peers = PeerAddresses::Create({}, {"127.0.0.1", 1}).value();
    return RelayMemberList(own, {.timeout = kWaitTimeout, .peers = &peers},
                           {std::make_shared<Quorum>(Quorum{quorum_.header}),
                            RelayParent{2, 1, true, ReplicaId{3}, source.address()}, ReplicaId{4}});
  }

  Quorum quorum_ = {{QuorumId{2}, 7}, {{ReplicaId{3}, "a:1", false}, {ReplicaId{4}, "b:2", true}}};
};

TEST_F(MemberListTest, TheAnnouncedListIsTaken) {
  ASSERT_OK_AND_ASSIGN(const auto quorum, Receive(Framed(quorum_)));
  EXPECT_EQ(quorum->members.front().address, "a:1");
}

TEST_F(MemberListTest, AnyOtherIsRefusedAndItsSourceBlamed) {
  std::vector<Quorum> others(4, quorum_);
  others[0].header.base.step = 9;
  others[1].members.pop_back();
  others[2].members.back().replica = ReplicaId{5};
  others[3].members.back().heals = false;
  std::vector<std::string> replies = {HeaderOf(0), HeaderOf(std::uint64_t{1} << 50U),
                                      HeaderOf(3) + "abc"};
  for (const Quorum& other : others) replies.push_back(Framed(other));
  for (const std::string& reply : replies) {
    const absl::Status error = Receive(reply).status();
    EXPECT_THAT(error, StatusIs(StatusCode::kDataLoss, HasSubstr("list of members from rank 3")));
    EXPECT_EQ(FaultOf(error).peer, ReplicaId{3});
  }
}

TEST_F(MemberListTest, ASourceThatDiesHalfWayIsBlamed) {
  const Fault fault = FaultOf(Receive(Framed(quorum_).substr(0, 20)).status());
  EXPECT_EQ(fault.kind, Fault::Kind::kLinkClosed);
  EXPECT_EQ(fault.peer, ReplicaId{3});
}

TEST_F(MemberListTest, AMemberThatNeverAsksIsBlamedBeforeAnyoneBlamesItsSource) {
  Listener own = Listener::Bind({.host = "127.0.0.1"}).value();
  const absl::Status error =
      RelayMemberList(own, {.timeout = absl::Milliseconds(40)},
                      {std::make_shared<Quorum>(quorum_), std::nullopt, ReplicaId{3}})
          .status();
  EXPECT_THAT(error, StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("20ms")));
  EXPECT_EQ(FaultOf(error).peer, ReplicaId{4});
}

}  // namespace
}  // namespace muster::test
