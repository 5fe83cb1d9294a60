#include "collective/transport/control_channel.h"

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <optional>

#include <gmock/gmock.h>

namespace muster::test {
namespace {

class ControlChannelTest : public testing::Test {
 protected:
  static std::array<int, 2> SocketPair() {
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    return ends;
  }

  const std::array<int, 2> ends_ = SocketPair();
  ControlChannel near_{UniqueFd(ends_[0])};
  ControlChannel far_{UniqueFd(ends_[1])};
};

TEST_F(ControlChannelTest, OneReadLosesNeitherASetupMessageNorThePingAndCloseReasonBehindIt) {
  const std::array sent = {std::byte{3}, std::byte{7}};
  far_.SendHeartbeat();
  far_.SendSetup(sent);
  far_.Ping();
  far_.Close({.code = absl::StatusCode::kUnavailable, .blamed = 4, .cause = "rank 4 died"});
  near_.Read({});

  std::array<std::byte, 2> received = {};
  EXPECT_TRUE(near_.TakeSetup(received));
  EXPECT_EQ(received, sent);
  EXPECT_FALSE(near_.TakeSetup(received));
  EXPECT_TRUE(near_.TakeHeartbeat());
  EXPECT_FALSE(near_.TakeHeartbeat());
  EXPECT_EQ(near_.close_reason().value_or(CloseReason()).blamed, 4);
  far_.Read({});
  EXPECT_TRUE(far_.answered());
}

TEST_F(ControlChannelTest, MoreSetupMessagesThanConnectingNeedsEndIt) {
  for (int i = 0; i < 3; ++i) far_.SendSetup(std::array<std::byte, 30>());
  near_.Read({});
  EXPECT_TRUE(near_.ended());
  EXPECT_FALSE(near_.close_reason());
}

}  // namespace
}  // namespace muster::test
