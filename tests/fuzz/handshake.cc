// Either end of a link's handshake, against a peer that may or may not know the token.
#include "net/handshake.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <future>

#include "fuzz/target.h"
#include "muster/listener.h"
#include "net/acceptor.h"
#include "net/rendezvous.h"
#include "net/socket.h"
#include "support/tls_by_hand.h"

namespace muster::fuzz {
namespace {

// With the token, the piece is a hello or an answer. Without, it is the bytes of the connection.
enum Kind : std::uint8_t { kAccept, kDial };
enum Option : std::uint8_t { kKnowsToken = 1, kPartial = 2 };

constexpr const char* kToken = "token";
constexpr const char* kTerms = "2 ranks and transport tcp";
constexpr std::uint64_t kGeneration = 7;

template <typename Bytes>
Bytes Fit(absl::string_view text) {
  Bytes bytes = {};
  std::ranges::copy(BytesOf(text.substr(0, bytes.size())), bytes.begin());
  return bytes;
}

// Rank 0, which waits for rank 1 on a thread of its own.
class RealRank {
 public:
  RealRank(Listener& listener, const std::string& peer, bool dial, bool partial)
      : plan_{.token = kToken,
              .generation = kGeneration,
              .peers = {{.rank = 1, .address = peer, .dial = dial}},
              .timeout = absl::InfiniteDuration(),
              .cancellation = stop_.get(),
              .terms = kTerms,
              .partial = partial},
        result_(std::async(std::launch::async, [this, &listener] {
          const absl::Status status = MeetPeers(
              listener, plan_,
              [this](std::size_t /*index*/, Connection met) { connection_ = std::move(met); });
          done_->Cancel(absl::CancelledError());
          return status;
        })) {}

  // Until it has an outcome, or `fd` is readable.
  void Await(int fd) const {
    std::array<pollfd, 2> fds = {{{done_->fd(), POLLIN, 0}, {fd, POLLIN, 0}}};
    while (poll(fds.data(), fds.size(), -1) <= 0) {
    }
  }

  bool EndsLinked() {
    stop_->Cancel(absl::CancelledError());
    const absl::Status status = result_.get();
    RequirePrintable(status);
    Require(status.ok() == connection_.valid(), "a rendezvous's result disagrees with its links");
    Require(status.ok() || absl::IsCancelled(status) || Blamed(status) == 1, status.message());
    return status.ok();
  }

 private:
  const std::shared_ptr<Cancellation> stop_ = Cancellation::Create().value();
  const std::shared_ptr<Cancellation> done_ = Cancellation::Create().value();
  const Rendezvous plan_;
  Connection connection_;
  std::future<absl::Status> result_;
};

// Sends the piece, of which TLS carries at most `most` bytes, and then ends its half.
Connection Speak(UniqueFd socket, const Piece& piece, bool dial, std::size_t most) {
  CloseAbruptly(socket.get());
  const bool knows = (piece.option & kKnowsToken) != 0;
  Connection connection =
      knows ? test::Shake(std::move(socket), kToken, dial) : Connection(std::move(socket));
  Require(connection.valid(), "the token was refused");
  HelloBytes hello = {};
  if (knows && !dial) Require(test::ReceiveWhole(connection, hello), "no hello came");
  connection.SendWhole(BytesOf(absl::string_view(piece.body).substr(0, knows ? most : SIZE_MAX)));
  connection.StopSending();
  return connection;
}

bool Accept(Listener& listener, const Piece& piece) {
  RealRank honest(listener, "", /*dial=*/false, (piece.option & kPartial) != 0);
  UniqueFd socket = StartConnect(LocalAddress(listener.acceptor().fd()).value()).value();
  pollfd writable = {socket.get(), POLLOUT, 0};
  while (poll(&writable, 1, -1) <= 0) {
  }
  const Connection connection = Speak(std::move(socket), piece, /*dial=*/true, sizeof(HelloBytes));
  const std::string reply = Receive(connection.fd(), connection.ssl() != nullptr ? 1 : SIZE_MAX);

  const Hello hello = DecodeHello(Fit<HelloBytes>(piece.body));
  const bool due = connection.ssl() != nullptr && piece.body.size() >= sizeof(HelloBytes) &&
                   hello.purpose == Purpose::kCollective && hello.generation == kGeneration &&
                   hello.from == 1 && hello.to == 0 && hello.terms == kTerms &&
                   hello.release == Release();
  Require(honest.EndsLinked() == due, "the wrong caller was accepted, or the right one was not");
  // Or a recording has got as far as the listener's half of the handshake.
  return due || (connection.ssl() == nullptr && reply.starts_with('\x16'));
}

bool Dial(Listener& listener, const Piece& piece) {
  static const UniqueFd port = ListenTcp({.host = "127.0.0.1"}).value();
  RealRank honest(listener, LocalAddress(port.get())->host_port().ToString(), /*dial=*/true,
                  (piece.option & kPartial) != 0);
  honest.Await(port.get());
  const Connection connection =
      Speak(AcceptTcp(port.get()).value(), piece, /*dial=*/false, sizeof(AnswerBytes));
  honest.Await(port.get());  // It dials again if the connection ends too early.

  const bool due =
      connection.ssl() != nullptr && piece.body.size() >= sizeof(AnswerBytes) &&
      DecodeAnswer(Fit<AnswerBytes>(piece.body)).verdict == HandshakeVerdict::kAccepted;
  Require(honest.EndsLinked() == due, "the wrong answer was believed, or the right one was not");
  for (UniqueFd again; (again = AcceptTcp(port.get()).value()).valid();) CloseAbruptly(again.get());
  return due;
}

bool Run(const Input& input) {
  static Listener listener = Listener::Bind({}).value();
  return (input[0].kind % 2 == kAccept ? Accept : Dial)(listener, input[0]);
}

std::string RecordClientHello() {
  SocketPair sockets;
  LinkTls tls;
  Connection connection(std::move(sockets.near));
  connection.StartTls(tls.Dial(LinkKey::Of(kToken)));
  connection.Handshake();
  return Drain(sockets.far.get());
}

std::vector<Input> Seeds() {
  const HelloBytes hello = EncodeHello({.generation = kGeneration, .from = 1, .terms = kTerms});
  return {{{kAccept, kKnowsToken, std::string(Text(hello))}},
          {{kAccept, 0, RecordClientHello()}},
          {{kDial, kKnowsToken, std::string(Text(EncodeAnswer({.rank = 1, .terms = kTerms})))}}};
}

}  // namespace

Target HandshakeTarget() { return {"handshake", Seeds, Run}; }

}  // namespace muster::fuzz
