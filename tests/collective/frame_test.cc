#include "collective/transport/frame.h"

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include <absl/strings/escaping.h>
#include <gmock/gmock.h>

#include "collective/transport/tcp_link.h"

namespace muster::test {
namespace {

TEST(FrameTest, AHeaderHasOneLayoutOnEveryHost) {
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

TEST(FrameTest, OnlyALongPayloadsHeaderIsPadded) {
  for (const auto& [payload, header] : {std::array{1024, 24}, {1025, 64}}) {
    std::array<int, 2> ends = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const UniqueFd reader(ends[0]);
    std::vector<Connection> sockets;
    sockets.emplace_back(UniqueFd(ends[1]));
    ASSERT_EQ(NewTcpLink(std::move(sockets))->Send({Call(), 0}, std::vector<std::byte>(payload)),
              Io::kDone);
    std::vector<std::byte> bytes(10'000);
    EXPECT_EQ(recv(reader.get(), bytes.data(), bytes.size(), MSG_WAITALL), header + payload);
  }
}

}  // namespace
}  // namespace muster::test
