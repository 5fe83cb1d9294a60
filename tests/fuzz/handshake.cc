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

namespace muster::fuzz {
namespace {

// The first piece is a hello or a challenge. For a dialler, the second is the answer.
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
class RealAcceptor {
 public:
  RealAcceptor(Listener& listener, const std::string& peer, bool dial, bool partial)
      : plan_{.token = kToken,
              .generation = kGeneration,
              .peers = {{.rank = 1, .address = peer, .dial = dial}},
              .timeout = absl::InfiniteDuration(),
              .cancellation = stop_.get(),
              .terms = kTerms,
              .partial = partial},
        result_(std::async(std::launch::async, [this, &listener] {
          const absl::Status status =
              MeetPeers(listener, plan_,
                        [this](std::size_t /*index*/, UniqueFd met) { socket_ = std::move(met); });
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
    Require(status.ok() == socket_.valid(), "a rendezvous's result disagrees with its sockets");
    Require(status.ok() || absl::IsCancelled(status) || Blamed(status) == 1, status.message());
    return status.ok();
  }

 private:
  const std::shared_ptr<Cancellation> stop_ = Cancellation::Create().value();
  const std::shared_ptr<Cancellation> done_ = Cancellation::Create().value();
  const Rendezvous plan_;
  UniqueFd socket_;
  std::future<absl::Status> result_;
};

bool Accept(Listener& listener, const Piece& piece, const Piece& proof) {
  const bool knows = (piece.option & kKnowsToken) != 0;
  RealAcceptor honest(listener, "", /*dial=*/false, (piece.option & kPartial) != 0);
  const UniqueFd socket = StartConnect(LocalAddress(listener.acceptor().fd()).value()).value();
  CloseAbruptly(socket.get());
  pollfd writable = {socket.get(), POLLOUT, 0};
  while (poll(&writable, 1, -1) <= 0) {
  }

  Transcript transcript = {.hello = Fit<HelloBytes>(piece.body)};
  const bool whole = piece.body.size() >= transcript.hello.size();
  Send(socket.get(), piece.body.substr(0, transcript.hello.size()));
  if (whole) {
    transcript.challenge = Fit<ChallengeBytes>(Receive(socket.get(), sizeof(ChallengeBytes)));
    Send(socket.get(), knows ? Text(Prove(kToken, transcript)) : proof.body);
  }
  shutdown(socket.get(), SHUT_WR);
  const std::string answer = Receive(socket.get(), sizeof(AnswerBytes));

  const Hello hello = DecodeHello(transcript.hello);
  const bool due = whole && knows && VersionOf(transcript.hello) == kProtocolVersion &&
                   hello.purpose == Purpose::kCollective && hello.generation == kGeneration &&
                   hello.from == 1 && hello.to == 0 && hello.terms == kTerms &&
                   hello.release == Release();
  Require(honest.EndsLinked() == due, "the wrong caller was accepted, or the right one was not");
  Require(knows || !whole || answer.find_first_not_of('\0', 1) == std::string::npos,
          "a stranger was told more than a verdict");
  return due;
}

bool Dial(Listener& listener, const Piece& piece, const Piece& reply) {
  static const UniqueFd port = ListenTcp({.host = "127.0.0.1"}).value();
  const bool knows = (piece.option & kKnowsToken) != 0;
  RealAcceptor honest(listener, LocalAddress(port.get())->host_port().ToString(), /*dial=*/true,
                      (piece.option & kPartial) != 0);
  honest.Await(port.get());
  const UniqueFd socket = AcceptTcp(port.get()).value();
  CloseAbruptly(socket.get());

  const Transcript transcript = {Fit<HelloBytes>(Receive(socket.get(), sizeof(HelloBytes))),
                                 Fit<ChallengeBytes>(piece.body)};
  const Answer answer = {.verdict = HandshakeVerdict{reply.kind},
                         .rank = static_cast<std::int8_t>(reply.option),
                         .terms = reply.body};
  const bool whole = piece.body.size() >= transcript.challenge.size();
  Send(socket.get(), piece.body.substr(0, transcript.challenge.size()));
  if (whole)
    Send(socket.get(), knows ? Text(EncodeAnswer(answer, kToken, transcript)) : reply.body);
  shutdown(socket.get(), SHUT_WR);
  honest.Await(port.get());  // It dials again if the connection ends too early.

  const bool due = whole && knows && VersionOf(transcript.challenge) == kProtocolVersion &&
                   answer.verdict == HandshakeVerdict::kAccepted;
  Require(honest.EndsLinked() == due, "the wrong answer was believed, or the right one was not");
  for (UniqueFd again; (again = AcceptTcp(port.get()).value()).valid();) CloseAbruptly(again.get());
  return due;
}

bool Run(const Input& input) {
  static Listener listener = Listener::Bind({}).value();
  return (input[0].kind % 2 == kAccept ? Accept : Dial)(listener, input[0], input.back());
}

std::vector<Input> Seeds() {
  HelloBytes hello = EncodeHello({.generation = kGeneration, .from = 1, .terms = kTerms});
  ChallengeBytes challenge = NewChallenge();
  std::fill_n(&hello[24], 16, std::byte{1});  // The nonces, so that the seeds repeat.
  std::fill(&challenge[kPreambleBytes], challenge.end(), std::byte{1});
  return {{{kAccept, kKnowsToken, std::string(Text(hello))}, {.body = std::string(32, 'p')}},
          {{kDial, kKnowsToken, std::string(Text(challenge))},
           {.body = std::string(sizeof(AnswerBytes), 'a')}}};
}

}  // namespace

Target HandshakeTarget() { return {"handshake", Seeds, Run}; }

}  // namespace muster::fuzz
