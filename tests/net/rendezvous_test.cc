#include "net/rendezvous.h"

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
#include "net/acceptor.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using Sockets = absl::StatusOr<std::vector<UniqueFd>>;

constexpr const char* kToken = "a-secret-that-stays-here";

bool AwaitReadable(int fd) {
  pollfd entry = {.fd = fd, .events = POLLIN};
  return poll(&entry, 1, static_cast<int>(absl::ToInt64Milliseconds(kWaitTimeout))) == 1;
}

// False if the connection ends first.
bool ReceiveWhole(const UniqueFd& socket, std::span<std::byte> message) {
  for (std::size_t filled = 0; filled < message.size();) {
    if (!AwaitReadable(socket.get()) || !ReceiveSome(socket.get(), message, filled)) return false;
  }
  return true;
}

bool IsClosedByPeer(const UniqueFd& socket) {
  std::array<std::byte, 1> byte = {};
  return AwaitReadable(socket.get()) && !ReceiveWhole(socket, byte);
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

  // The dialler's side by hand, up to the challenge.
  UniqueFd SayHello(const Hello& hello, Transcript& transcript) {
    UniqueFd socket = DialLoopback(PortOf(acceptor_.address()));
    transcript.hello = EncodeHello(hello);
    EXPECT_TRUE(SendWhole(socket.get(), transcript.hello));
    EXPECT_TRUE(ReceiveWhole(socket, transcript.challenge));
    return socket;
  }

  UniqueFd CallWithProof(const Hello& hello, Transcript& transcript) {
    UniqueFd socket = SayHello(hello, transcript);
    EXPECT_TRUE(SendWhole(socket.get(), Prove(kToken, transcript)));
    return socket;
  }

  // The acceptor's side by hand.
  void DialImpostor() {
    impostor_ = ListenTcp({"127.0.0.1", 0}).value();
    dialing_.peers[0].address = LocalAddress(impostor_.get())->host_port().ToString();
  }
  UniqueFd HearHello(Transcript& transcript) {
    EXPECT_TRUE(AwaitReadable(impostor_.get()));
    UniqueFd socket = AcceptTcp(impostor_.get()).value();
    EXPECT_TRUE(ReceiveWhole(socket, transcript.hello));
    return socket;
  }

  const Hello hello_ = {.generation = 7, .from = 5, .to = 2};
  std::shared_ptr<Cancellation> cancellation_ = Cancellation::Create().value();
  Listener acceptor_ = Listener::Bind({}).value();
  Listener dialer_ = Listener::Bind({}).value();
  Rendezvous accepting_ = Plan(2, 5, dialer_.address());
  Rendezvous dialing_ = Plan(5, 2, acceptor_.address());
  UniqueFd impostor_;
};

TEST_F(RendezvousTest, GivesBothEndsOfOneConnection) {
  std::future<Sockets> accepted = Accept();
  ASSERT_OK_AND_ASSIGN(const std::vector<UniqueFd> near, Dial());
  ASSERT_OK_AND_ASSIGN(const std::vector<UniqueFd> far, accepted.get());
  std::array byte = {std::byte{0}};
  ASSERT_TRUE(SendWhole(near.at(0).get(), std::array{std::byte{42}}));
  ASSERT_TRUE(ReceiveWhole(far.at(0), byte));
  EXPECT_EQ(byte[0], std::byte{42});
}

TEST_F(RendezvousTest, AWrongTokenIsRefusedAndDoesNotDisturbTheListener) {
  std::future<Sockets> accepted = Accept();
  dialing_.token = "another";
  EXPECT_THAT(Dial(), StatusIs(StatusCode::kPermissionDenied, HasSubstr("another token")));
  dialing_.token = kToken;
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, AProofServesForOneConnectionRankPurposeAndGenerationOnly) {
  std::future<Sockets> accepted = Accept();
  Transcript earlier;
  const UniqueFd first = SayHello(hello_, earlier);
  // Offsets of the purpose, generation and both ranks; and none, with a challenge from before.
  for (const int changed : {7, 8, 16, 20, -1}) {
    Transcript transcript;
    const UniqueFd socket = SayHello(hello_, transcript);
    if (changed < 0) {
      transcript.challenge = earlier.challenge;
    } else {
      transcript.hello.at(changed) ^= std::byte{1};
    }
    AnswerBytes answer = {};
    EXPECT_TRUE(SendWhole(socket.get(), Prove(kToken, transcript)) && ReceiveWhole(socket, answer));
    EXPECT_EQ(answer, AnswerBytes{static_cast<std::byte>(HandshakeVerdict::kWrongToken)});
  }
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, AListenerWithoutTheTokenNeitherLearnsItNorIsBelieved) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Transcript transcript = {.challenge = NewChallenge()};
  const UniqueFd socket = HearHello(transcript);
  ProofBytes proof = {};
  EXPECT_TRUE(SendWhole(socket.get(), transcript.challenge) && ReceiveWhole(socket, proof));
  AnswerBytes reflected = EncodeAnswer({.rank = 2}, "a guess", transcript);
  std::ranges::copy(proof, reflected.end() - proof.size());
  EXPECT_TRUE(SendWhole(socket.get(), reflected));

  EXPECT_THAT(dialed.get(),
              StatusIs(StatusCode::kPermissionDenied, testing::Not(HasSubstr(kToken))));
  const auto token = std::as_bytes(std::span(kToken, 8));
  EXPECT_TRUE(std::ranges::search(transcript.hello, token).empty());
  EXPECT_TRUE(std::ranges::search(proof, token).empty());
}

TEST_F(RendezvousTest, TheHelloHasOneLayoutOnEveryHost) {
  const HelloBytes bytes =
      EncodeHello({.purpose = Purpose::kHealing, .generation = 0x0102, .from = 0x0304, .to = 5});
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(bytes.data()), 24),
            std::string("\2MUSTER\2"
                        "\2\1\0\0\0\0\0\0"
                        "\4\3\0\0"
                        "\5\0\0\0",
                        24));
}

TEST_F(RendezvousTest, AnotherProtocolVersionIsNamed) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Transcript transcript = {.challenge = NewChallenge()};
  const UniqueFd socket = HearHello(transcript);
  transcript.challenge[0] = std::byte{9};
  EXPECT_TRUE(SendWhole(socket.get(), transcript.challenge));
  EXPECT_THAT(dialed.get(), StatusIs(StatusCode::kFailedPrecondition, HasSubstr("version 9")));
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
    Transcript transcript;
    const UniqueFd socket = CallWithProof(hello, transcript);
    const absl::Status error = accepted.get().status();
    EXPECT_THAT(error, RefusesRelease("rank 5"));
    EXPECT_EQ(Blamed(error), 5);

    AnswerBytes bytes = {};
    ASSERT_TRUE(ReceiveWhole(socket, bytes));
    const Answer answer = DecodeAnswer(bytes, kToken, transcript);
    EXPECT_EQ(answer.verdict, HandshakeVerdict::kOtherTerms);
    EXPECT_EQ(answer.release, Release());
  }
}

TEST_F(RendezvousTest, ADiallerNamesItsReleaseAndShowsBothWhenItIsRefused) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Transcript transcript = {.challenge = NewChallenge()};
  const UniqueFd socket = HearHello(transcript);
  EXPECT_EQ(DecodeHello(transcript.hello).release, Release());
  const Answer answer = {.verdict = HandshakeVerdict::kOtherTerms, .rank = 2, .release = "99.0.0"};
  ProofBytes proof = {};
  EXPECT_TRUE(SendWhole(socket.get(), transcript.challenge) && ReceiveWhole(socket, proof) &&
              SendWhole(socket.get(), EncodeAnswer(answer, kToken, transcript)));
  const absl::Status error = dialed.get().status();
  EXPECT_THAT(error, RefusesRelease("rank 2"));
  EXPECT_EQ(Blamed(error), 2);
}

TEST_F(RendezvousTest, ADroppedConnectionIsDialledAgain) {
  DialImpostor();
  std::future<Sockets> dialed = DialLater();
  Transcript transcript = {.challenge = NewChallenge()};
  HearHello(transcript).Reset();
  const UniqueFd socket = HearHello(transcript);
  ProofBytes proof = {};
  EXPECT_TRUE(SendWhole(socket.get(), transcript.challenge) && ReceiveWhole(socket, proof) &&
              SendWhole(socket.get(), EncodeAnswer({.rank = 2}, kToken, transcript)));
  EXPECT_OK(dialed.get());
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
  Transcript transcript;
  const UniqueFd peer = SayHello(hello_, transcript);
  const UniqueFd oldest = DialLoopback(PortOf(acceptor_.address()));
  [[maybe_unused]] const std::vector<UniqueFd> strangers =
      SendStrangers(PortOf(acceptor_.address()), Acceptor::kMaxUnproven);
  EXPECT_TRUE(IsClosedByPeer(oldest));

  EXPECT_TRUE(SendWhole(peer.get(), Prove(kToken, transcript)));
  EXPECT_OK(accepted.get());
}

TEST_F(RendezvousTest, CallersForAnotherGenerationOrPurposeAreKeptForIt) {
  std::future<Sockets> accepted = Accept();
  std::array<Transcript, 2> transcripts;
  const UniqueFd next = CallWithProof({.generation = 8, .from = 5, .to = 2}, transcripts[0]);
  const UniqueFd healing = CallWithProof(
      {.purpose = Purpose::kHealing, .generation = 7, .from = 5, .to = 2}, transcripts[1]);
  EXPECT_OK(Dial());
  EXPECT_OK(accepted.get());

  Rendezvous heal = accepting_;
  heal.purpose = Purpose::kHealing;
  EXPECT_OK(ConnectPeers(acceptor_, heal));
  accepting_.generation = 8;
  EXPECT_OK(ConnectPeers(acceptor_, accepting_));
  AnswerBytes answer = {};
  ASSERT_TRUE(ReceiveWhole(next, answer));
  EXPECT_EQ(DecodeAnswer(answer, kToken, transcripts[0]).verdict, HandshakeVerdict::kAccepted);
}

TEST_F(RendezvousTest, OnlySoManyCallersAreKeptAndThoseThatHangUpAreDropped) {
  std::future<Sockets> accepted = Accept();
  std::vector<UniqueFd> stale;
  for (std::size_t i = 0; i < Acceptor::kMaxParked + 2; ++i) {
    Transcript transcript;
    stale.push_back(CallWithProof({.generation = 1, .from = 5, .to = 2}, transcript));
  }
  EXPECT_TRUE(IsClosedByPeer(stale.front()));
  shutdown(stale.back().get(), SHUT_WR);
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
  ASSERT_OK_AND_ASSIGN(const std::vector<UniqueFd> lifelines, accepted.get());
  accepting_.peers[0].watched_socket = lifelines[0].get();
  EXPECT_THAT(Accept().get(), StatusIs(StatusCode::kUnavailable, HasSubstr("until rank 5 left")));
}

TEST_F(RendezvousTest, ACancellationEndsTheWaitOnBothSides) {
  DialImpostor();
  std::future<Sockets> accepted = Accept();
  std::future<Sockets> dialed = DialLater();
  Transcript transcript;
  const UniqueFd unanswered = HearHello(transcript);
  cancellation_->Cancel(absl::AbortedError("over"));
  EXPECT_EQ(accepted.get().status(), absl::AbortedError("over"));
  EXPECT_EQ(dialed.get().status(), absl::AbortedError("over"));
}

}  // namespace
}  // namespace muster::test
