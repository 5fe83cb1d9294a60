#include "net/rendezvous.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <future>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/release.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/acceptor.h"
#include "net/certificates.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "support/forwarder.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/tls_by_hand.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Sockets = absl::StatusOr<std::vector<Connection>>;

constexpr const char* kToken = "a-secret-that-stays-here";

// Reads whatever comes first.
bool IsClosedByPeer(Connection& connection) {
  std::array<std::byte, 4096> more_than_comes = {};
  return !ReceiveWhole(connection, more_than_comes) && IsReady(connection.Watch(POLLIN));
}

std::string ReceiveFlight(Connection& connection) {
  std::string bytes(4096, '\0');
  EXPECT_TRUE(AwaitReadable(connection));
  bytes.resize(connection.Receive(std::as_writable_bytes(std::span(bytes))).value_or(0));
  return bytes;
}

// Rank 5 dials rank 2.
class RendezvousTest : public testing::Test {
 protected:
  Rendezvous Plan(int rank, int peer, const std::string& address) const {
    return {.token = kToken,
            .generation = 7,
            .rank = rank,
            .peers = {{.rank = peer, .address = address, .dial = rank > peer}},
            .timeout = absl::Minutes(10),
            .cancellation = cancellation_.get()};
  }

  std::future<Sockets> Accept() {
    return std::async(std::launch::async,
                      [this, plan = accepting_] { return ConnectPeers(acceptor_, plan); });
  }
  Sockets Dial() { return ConnectPeers(dialer_, dialing_); }
  std::future<Sockets> DialLater() {
    return std::async(std::launch::async, [this] { return Dial(); });
  }

  // The dialler's side by hand.
  UniqueFd Call() const {
    UniqueFd socket = DialLoopback(PortOf(acceptor_.address()));
    fcntl(socket.get(), F_SETFL, O_NONBLOCK);
    // As a real one does. Otherwise its hello would wait for a delayed acknowledgement.
    SetOption(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    return socket;
  }
  Connection SayHello(const Hello& hello) const {
    Connection connection = Shake(Call(), kToken, /*dial=*/true);
    EXPECT_TRUE(connection.SendWhole(EncodeHello(hello)));
    return connection;
  }

  // The acceptor's side by hand.
  void DialImpostor() {
    impostor_ = ListenTcp({"127.0.0.1", 0}).value();
    dialing_.peers[0].address = LocalAddress(impostor_.get())->host_port().ToString();
  }
  UniqueFd PickUp() const {
    pollfd entry = {impostor_.get(), POLLIN, 0};
    EXPECT_TRUE(WaitReadyUninterruptibly({&entry, 1}, MonotonicNow() + kWaitTimeout));
    return AcceptTcp(impostor_.get()).value();
  }
  Connection HearHello(Hello* hello = nullptr) const {
    Connection connection = Shake(PickUp(), kToken, /*dial=*/false);
    HelloBytes bytes = {};
    EXPECT_TRUE(ReceiveWhole(connection, bytes));
    if (hello != nullptr) *hello = DecodeHello(bytes);
    return connection;
  }

  // Whether a byte gets through, and does so inside TLS.
  bool IsEncrypted() {
    std::future<Sockets> accepted = Accept();
    std::vector<Connection> near = Dial().value();
    std::vector<Connection> far = accepted.get().value();
    std::array byte = {std::byte{42}};
    EXPECT_TRUE(far.at(0).SendWhole(byte) && ReceiveWhole(near.at(0), byte = {}));
    EXPECT_EQ(byte[0], std::byte{42});
    return near[0].ssl() != nullptr;
  }

  const Hello hello_ = {.generation = 7, .from = 5, .to = 2};
  std::shared_ptr<Cancellation> cancellation_ = Cancellation::Create().value();
  Listener acceptor_ = Listener::Bind({}).value();
  Listener dialer_ = Listener::Bind({}).value();
  Rendezvous accepting_ = Plan(2, 5, dialer_.address());
  Rendezvous dialing_ = Plan(5, 2, acceptor_.address());
  UniqueFd impostor_;
};

TEST_F(RendezvousTest, OnlyALinkThatLeadsStraightToThisHostIsPlain) {
  EXPECT_FALSE(IsEncrypted());
  const Forwarder forwarder(PortOf(acceptor_.address()));
  dialing_.peers[0].address = forwarder.address();
  EXPECT_TRUE(IsEncrypted());
}

TEST_F(RendezvousTest, EitherEndCanDemandEncryptionButBothMustWaiveIt) {
  for (Rendezvous* end : {&dialing_, &accepting_}) {
    end->encryption = Encryption::kAlways;
    EXPECT_TRUE(IsEncrypted());
    end->encryption = Encryption::kBetweenHosts;
  }
  const Forwarder forwarder(PortOf(acceptor_.address()));
  dialing_.peers[0].address = forwarder.address();
  for (Rendezvous* end : {&dialing_, &accepting_}) {
    end->encryption = Encryption::kOff;
    EXPECT_TRUE(IsEncrypted());
    end->encryption = Encryption::kBetweenHosts;
  }
  dialing_.encryption = accepting_.encryption = Encryption::kOff;
  EXPECT_FALSE(IsEncrypted());
}

TEST_F(RendezvousTest, AShortTokenIsRefusedBeyondLoopback) {
  acceptor_ = Listener::Bind({.host = "0.0.0.0", .advertised_host = "127.0.0.1"}).value();
  accepting_.token = "4242";
  EXPECT_THAT(Accept().get(), StatusIs(StatusCode::kInvalidArgument, HasSubstr("could guess")));
}

TEST_F(RendezvousTest, AWrongTokenIsRefusedAndDoesNotDisturbTheListener) {
  std::future<Sockets> accepted = Accept();
  dialing_.token = "another";
  EXPECT_THAT(Dial(), StatusIs(StatusCode::kPermissionDenied, HasSubstr("another token")));
  dialing_.token = kToken;
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, ARecordedDiallerIsNotAccepted) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  std::future<Sockets> accepted = Accept();
  Connection dialler(PickUp());
  Connection acceptor(Call());
  std::string recording;
  while (accepted.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready ||
         dialed.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    if (IsReady(acceptor.Watch(POLLIN))) WriteAll(dialler.fd(), ReceiveFlight(acceptor));
    if (!IsReady(dialler.Watch(POLLIN))) continue;
    const std::string flight = ReceiveFlight(dialler);
    recording += flight;
    WriteAll(acceptor.fd(), flight);
  }
  ASSERT_OK(accepted.get());
  EXPECT_THAT(recording, Not(testing::AnyOf(HasSubstr(kToken), HasSubstr(Release()))));

  accepted = Accept();
  Connection replay(Call());
  WriteAll(replay.fd(), recording);
  EXPECT_TRUE(IsClosedByPeer(replay));
  cancellation_->Cancel(absl::AbortedError("over"));
  EXPECT_EQ(accepted.get().status(), absl::AbortedError("over"));
}

// Or one flipped bit would end a job.
TEST_F(RendezvousTest, NoDamageToTheFirstFlightReadsAsAnotherToken) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Connection dialler(PickUp());
  const std::string flight = ReceiveFlight(dialler);
  std::future<Sockets> accepted = Accept();
  for (std::size_t at = 0; at < flight.size(); ++at) {
    std::string damaged = flight;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << (at % 8)));
    Connection caller(Call());
    WriteAll(caller.fd(), damaged);
    caller.StopSending();
    ASSERT_TRUE(IsClosedByPeer(caller));
  }
  EXPECT_EQ(acceptor_.acceptor().wrong_tokens(), 0);
  cancellation_->Cancel(absl::AbortedError("over"));
}

TEST_F(RendezvousTest, AListenerWithoutTheTokenIsNotBelieved) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  const TlsServer certified({IdentityOf("a guess")});
  for (int attempt = 0; attempt <= 16; ++attempt) {
    if (attempt % 2 == 0) {
      EXPECT_FALSE(Shake(PickUp(), "a guess", /*dial=*/false).valid());
      continue;
    }
    Connection connection(PickUp());
    connection.StartTls(certified.Accept());
    std::optional<bool> done = false;
    while (done == false && AwaitReadable(connection)) done = connection.Handshake();
    EXPECT_EQ(done, std::nullopt);
  }
  EXPECT_THAT(dialed.get(), StatusIs(StatusCode::kUnavailable, HasSubstr("not a Muster rank")));
}

TEST_F(RendezvousTest, TheHelloHasOneLayoutOnEveryHost) {
  const HelloBytes bytes = EncodeHello({.purpose = Purpose::kHealing,
                                        .generation = 0x0102,
                                        .from = 0x0304,
                                        .to = 5,
                                        .local_port = 0x0607,
                                        .terms = "t",
                                        .release = "9.9"});
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(bytes.data()), 54),
            "9.9" + std::string(29, '\0') +
                std::string("\2"
                            "\2\1\0\0\0\0\0\0"
                            "\4\3\0\0"
                            "\5\0\0\0"
                            "\0\7\6t\0",
                            22));
}

auto RefusesRelease(const std::string& peer) {
  return StatusIs(StatusCode::kFailedPrecondition,
                  AllOf(HasSubstr(peer + " runs Muster 99.0.0"),
                        HasSubstr(std::string("this process runs Muster ") + Release())));
}

TEST_F(RendezvousTest, AnAcceptorRefusesAnotherReleaseAndNamesItsOwnInTheAnswer) {
  for (const bool partial : {false, true}) {
    accepting_.partial = partial;
    std::future<Sockets> accepted = Accept();
    Hello hello = hello_;
    hello.release = "99.0.0";
    Connection socket = SayHello(hello);
    const absl::Status error = accepted.get().status();
    EXPECT_THAT(error, RefusesRelease("rank 5"));
    EXPECT_EQ(Blamed(error), 5);

    AnswerBytes bytes = {};
    ASSERT_TRUE(ReceiveWhole(socket, bytes));
    const Answer answer = DecodeAnswer(bytes);
    EXPECT_EQ(answer.verdict, HandshakeVerdict::kOtherTerms);
    EXPECT_EQ(answer.release, Release());
  }
}

TEST_F(RendezvousTest, ADiallerNamesItsReleaseAndShowsBothWhenItIsRefused) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Hello hello;
  Connection connection = HearHello(&hello);
  EXPECT_EQ(hello.release, Release());
  EXPECT_TRUE(connection.SendWhole(
      EncodeAnswer({.verdict = HandshakeVerdict::kOtherTerms, .rank = 2, .release = "99.0.0"})));
  const absl::Status error = dialed.get().status();
  EXPECT_THAT(error, RefusesRelease("rank 2"));
  EXPECT_EQ(Blamed(error), 2);
}

TEST_F(RendezvousTest, ADroppedConnectionIsDialledAgain) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  PickUp().Reset();
  HearHello() = {};
  Connection connection = HearHello();
  EXPECT_TRUE(connection.SendWhole(EncodeAnswer({.rank = 2})));
  EXPECT_OK(dialed.get());
}

TEST_F(RendezvousTest, AnAnswerThatWasLostIsAnOutageAndNoDisagreement) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  HearHello() = {};
  Connection connection = HearHello();
  EXPECT_TRUE(connection.SendWhole(EncodeAnswer({.verdict = HandshakeVerdict::kUnexpected})));
  EXPECT_THAT(dialed.get(), StatusIs(StatusCode::kUnavailable, HasSubstr("has broken")));
}

TEST_F(RendezvousTest, ARefusedConnectionFailsAtOnceWithBothRanksTheAddressAndTheRemedy) {
  // Bound but not listening, so that the port refuses and nobody else can take it.
  const UniqueFd holder(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const SocketAddress any = Resolve({"127.0.0.1", 0})->front();
  ASSERT_EQ(bind(holder.get(), any.get(), any.size()), 0);
  const std::string address = LocalAddress(holder.get())->host_port().ToString();
  dialing_.peers[0].address = address;

  const absl::Status error = Dial().status();
  EXPECT_THAT(error, StatusIs(StatusCode::kUnavailable,
                              AllOf(HasSubstr("rank 5 cannot connect to rank 2 at " + address),
                                    HasSubstr("refused"), HasSubstr("advertise"))));
  EXPECT_EQ(Blamed(error), 2);
}

TEST_F(RendezvousTest, DiallingTheWrongRankIsExplainedAndDoesNotDisturbIt) {
  std::future<Sockets> accepted = Accept();
  EXPECT_THAT(ConnectPeers(dialer_, Plan(5, 3, acceptor_.address())),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("rank 2 answers there")));
  EXPECT_THAT(ConnectPeers(dialer_, Plan(6, 2, acceptor_.address())),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("no connection from rank 6")));
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, AFloodOfStrangersDropsTheOldestAndSparesAPeerInMidHandshake) {
  std::future<Sockets> accepted = Accept();
  Connection peer = Shake(Call(), kToken, /*dial=*/true);
  Connection oldest(Call());
  [[maybe_unused]] const std::vector<UniqueFd> strangers =
      SendStrangers(PortOf(acceptor_.address()), Acceptor::kMaxUnproven);
  EXPECT_TRUE(IsClosedByPeer(oldest));

  EXPECT_TRUE(peer.SendWhole(EncodeHello(hello_)));
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, CallersForAnotherGenerationOrPurposeAreKeptForIt) {
  std::future<Sockets> accepted = Accept();
  Connection next = SayHello({.generation = 8, .from = 5, .to = 2});
  const Connection healing =
      SayHello({.purpose = Purpose::kHealing, .generation = 7, .from = 5, .to = 2});
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());

  Rendezvous heal = accepting_;
  heal.purpose = Purpose::kHealing;
  EXPECT_OK(ConnectPeers(acceptor_, heal));
  accepting_.generation = 8;
  EXPECT_OK(ConnectPeers(acceptor_, accepting_));
  AnswerBytes answer = {};
  ASSERT_TRUE(ReceiveWhole(next, answer));
  EXPECT_EQ(DecodeAnswer(answer).verdict, HandshakeVerdict::kAccepted);
}

TEST_F(RendezvousTest, OnlySoManyCallersAreKeptAndThoseThatHangUpAreDropped) {
  std::future<Sockets> accepted = Accept();
  std::vector<Connection> stale;
  stale.reserve(Acceptor::kMaxParked + 2);
  for (std::size_t i = 0; i < Acceptor::kMaxParked + 2; ++i) {
    stale.push_back(SayHello({.generation = 1, .from = 5, .to = 2}));
  }
  EXPECT_TRUE(IsClosedByPeer(stale.front()));
  stale.back().StopSending();
  EXPECT_TRUE(IsClosedByPeer(stale.back()));
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, ATimeoutListsTheMissingRanks) {
  accepting_.peers.push_back({.rank = 6, .address = "node-6:1"});
  accepting_.timeout = absl::Milliseconds(20);
  const absl::Status error = Accept().get().status();
  EXPECT_THAT(error, StatusIs(StatusCode::kDeadlineExceeded,
                              AllOf(HasSubstr("ranks 5"), HasSubstr("6 for 20ms"),
                                    HasSubstr(dialer_.address()))));
  EXPECT_EQ(Blamed(error), 5);
}

TEST_F(RendezvousTest, APeerThatGivesUpEndsTheWaitForTheRest) {
  accepting_.peers.push_back({.rank = 6, .address = "node-6:1"});
  accepting_.all_or_nothing = true;
  std::future<Sockets> accepted = Accept();
  EXPECT_OK(Dial());
  EXPECT_THAT(accepted.get(),
              StatusIs(StatusCode::kUnavailable, HasSubstr("for rank 6 until rank 5 left")));
}

TEST_F(RendezvousTest, AClosedWatchedSocketEndsTheWaitForItsPeer) {
  std::future<Sockets> accepted = Accept();
  EXPECT_OK(Dial());
  ASSERT_OK_AND_ASSIGN(const std::vector<Connection> lifelines, accepted.get());
  accepting_.peers[0].watched_socket = lifelines[0].fd();
  EXPECT_THAT(Accept().get(), StatusIs(StatusCode::kUnavailable, HasSubstr("until rank 5 left")));
}

TEST_F(RendezvousTest, ACancellationEndsTheWaitOnBothSides) {
  DialImpostor();
  std::future<Sockets> accepted = Accept();
  std::future<Sockets> dialed = DialLater();
  const Connection unanswered = HearHello();
  cancellation_->Cancel(absl::AbortedError("over"));
  EXPECT_EQ(accepted.get().status(), absl::AbortedError("over"));
  EXPECT_EQ(dialed.get().status(), absl::AbortedError("over"));
}

}  // namespace
}  // namespace muster::test
