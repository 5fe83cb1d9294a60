#include "net/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <future>
#include <random>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <openssl/ssl.h>

#include "base/wait.h"
#include "net/socket.h"
#include "support/tls_by_hand.h"

namespace muster::test {
namespace {

using Bytes = std::vector<std::byte>;

Bytes RandomBytes(std::size_t size, std::mt19937& random) {
  Bytes bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

class ConnectionTest : public testing::Test {
 protected:
  void SetUp() override { Connect(); }

  void Connect() {
    std::array<int, 2> ends = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    auto accepted = std::async(Shake, UniqueFd(ends[1]), "token", /*dial=*/false);
    near_ = Shake(UniqueFd(ends[0]), "token", /*dial=*/true);
    far_ = accepted.get();
    ASSERT_TRUE(near_.valid() && far_.valid());
  }

  // Takes the records that are on their way to the far end, which Inject() can put back.
  std::string Intercept() const {
    std::string wire(1 << 17, '\0');
    wire.resize(std::max<ssize_t>(recv(far_.fd(), wire.data(), wire.size(), 0), 0));
    return wire;
  }
  void Inject(const std::string& wire) const { ASSERT_EQ(WriteAll(near_.fd(), wire), 0); }

  std::mt19937 random_{7};  // NOLINT(*-msc51-cpp,*-msc32-c,*-random-generator-seed)
  Connection near_;
  Connection far_;
};

TEST_F(ConnectionTest, SpeaksTls13WithAFreshKeyExchange) {
  EXPECT_EQ(SSL_version(near_.ssl()), TLS1_3_VERSION);
  EXPECT_EQ(SSL_get_negotiated_group(near_.ssl()), NID_X25519);
}

// Each end acts only when Watch() says so, as a byte that waits in OpenSSL would stall a real one.
TEST_F(ConnectionTest, MovesAnyPiecesThroughASmallBufferAndNeverSleepsOnBytesThatItHolds) {
  for (const bool bulk : {false, true}) {
    SetOption(near_.fd(), SOL_SOCKET, SO_SNDBUF, 5000);
    if (bulk) near_.TuneForBulk();
    if (bulk) far_.TuneForBulk();
    const Bytes sent = RandomBytes(3 << 20, random_);
    Bytes received(sent.size());
    const auto piece = [&](std::size_t done) {
      return std::min<std::size_t>(sent.size() - done, 1 + (random_() % (1U << (random_() % 20))));
    };
    std::size_t offered = 0;
    for (std::size_t out = 0, in = 0; in < sent.size();) {
      const bool can_send = out < sent.size() && IsReady(near_.Watch(POLLOUT));
      const bool can_receive = IsReady(far_.Watch(POLLIN));
      ASSERT_TRUE(can_send || can_receive) << "stalled at " << in << " of " << out;
      if (can_send && random_() % 2 == 0) {
        offered = std::max(offered, out + piece(out));
        out += near_.Send(std::span(sent).subspan(out, offered - out)).value();
      } else if (can_receive) {
        in += far_.Receive(std::span(received).subspan(in, piece(in))).value();
      }
    }
    EXPECT_EQ(received, sent);
    EXPECT_FALSE(IsReady(far_.Watch(POLLIN)));
  }
}

TEST_F(ConnectionTest, DamageAnywhereDeliversOnlyWhatCameBeforeIt) {
  for (int trial = 0; trial < 300; ++trial) {
    Connect();
    const Bytes sent = RandomBytes(40'000, random_);
    ASSERT_EQ(near_.Send(sent), sent.size());
    std::string wire = Intercept();
    EXPECT_EQ(wire.find({reinterpret_cast<const char*>(sent.data()), 8}), std::string::npos);
    // Every tenth is in a record's header.
    const std::size_t at = random_() % (trial % 10 == 0 ? 5 : wire.size() - 200);
    const std::size_t count = 1 + (random_() % 100);
    if (trial % 3 == 0) wire[at] = static_cast<char>(wire[at] ^ (1 << (random_() % 8)));
    if (trial % 3 == 1) wire.erase(at, count);
    if (trial % 3 == 2) wire.insert(at, wire.substr(at, count));
    Inject(wire);
    near_.StopSending();
    Bytes received(sent.size());
    std::size_t filled = 0;
    while (filled < received.size() && far_.ReceiveSome(received, filled)) {
    }
    EXPECT_TRUE(std::equal(received.data(), received.data() + filled, sent.data())) << trial;
    EXPECT_LT(filled, sent.size()) << trial;
  }
}

TEST_F(ConnectionTest, ARepeatedRecordIsDamageAndAClosedConnectionIsNot) {
  std::array<std::byte, 8> message = {};
  ASSERT_TRUE(near_.SendWhole(message));
  const std::string wire = Intercept();
  Inject(wire + wire);
  EXPECT_TRUE(ReceiveWhole(far_, message));
  EXPECT_FALSE(ReceiveWhole(far_, message));
  EXPECT_TRUE(far_.damaged());

  Connect();
  near_.StopSending();
  EXPECT_FALSE(ReceiveWhole(far_, message));
  EXPECT_FALSE(far_.damaged());
  EXPECT_TRUE(far_.SendWhole(message) && ReceiveWhole(near_, message));
}

TEST_F(ConnectionTest, NoBytesCountAsSentOnceASendHasFailed) {
  far_ = {};
  for (const std::size_t size : {100, 1}) EXPECT_EQ(near_.Send(Bytes(size)), std::nullopt);
}

TEST_F(ConnectionTest, ChangesItsKeyLongBeforeItIsWornOut) {
  static int updates = 0;
  SSL_set_msg_callback(far_.ssl(), [](int /*sent*/, int /*version*/, int type, const void* bytes,
                                      std::size_t /*size*/, SSL* /*ssl*/, void* /*unused*/) {
    if (type == SSL3_RT_HANDSHAKE && *static_cast<const char*>(bytes) == SSL3_MT_KEY_UPDATE)
      ++updates;
  });
  for (int count = 0; count < 140'000; ++count) {
    int echo = -1;
    ASSERT_TRUE(near_.SendWhole(std::as_bytes(std::span(&count, 1))));
    ASSERT_EQ(far_.Receive(std::as_writable_bytes(std::span(&echo, 1))), sizeof echo);
    ASSERT_EQ(echo, count);
  }
  EXPECT_EQ(updates, 2);
}

}  // namespace
}  // namespace muster::test
