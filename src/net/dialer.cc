#include "net/dialer.h"

#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"

namespace muster {
namespace {

// A crowded listener drops a connection now and then; a forwarder to nowhere drops them all.
constexpr int kMaxRedials = 16;

}  // namespace

absl::Status CannotConnect(int rank, const Rendezvous::Peer& peer, absl::StatusCode code,
                           absl::string_view why) {
  return Blame({code, absl::StrFormat("rank %d cannot connect to rank %d at %s: %s", rank,
                                      peer.rank, Printable(peer.address), why)},
               peer.rank);
}

Dialer::Dialer(const Rendezvous& rendezvous, const Rendezvous::Peer& peer, bool advise)
    : rendezvous_(&rendezvous), peer_(&peer), advise_(advise) {}

absl::Status Dialer::Start() {
  const absl::StatusOr<HostPort> address = HostPort::Parse(peer_->address);
  if (!address.ok()) return Error(address.status().code(), address.status().message());
  absl::StatusOr<std::vector<SocketAddress>> candidates = Resolve(*address);
  if (!candidates.ok()) return Unreachable(candidates.status().message());
  candidates_ = *std::move(candidates);
  return Connect();
}

pollfd Dialer::Watch() const {
  if (stage_ == Stage::kConnecting) return {.fd = socket_.get(), .events = POLLOUT};
  return {.fd = socket_.get(), .events = POLLIN};
}

absl::StatusOr<UniqueFd> Dialer::Advance() {
  if (stage_ == Stage::kConnecting) {
    MUSTER_RETURN_IF_ERROR(SendHello());
  } else {
    MUSTER_RETURN_IF_ERROR(stage_ == Stage::kAwaitingChallenge ? ReadChallenge() : ReadAnswer());
  }
  return stage_ == Stage::kAccepted ? std::move(socket_) : UniqueFd();
}

absl::Status Dialer::Connect() {
  stage_ = Stage::kConnecting;
  filled_ = 0;
  absl::StatusOr<UniqueFd> socket = StartConnect(candidates_.front());
  if (!socket.ok()) return TryNextAddress(socket.status());
  socket_ = *std::move(socket);
  return absl::OkStatus();
}

// A listener is bound before its address is shared, so there is no point in waiting for it.
absl::Status Dialer::TryNextAddress(const absl::Status& error) {
  if (candidates_.size() == 1) return Unreachable(error.message());
  candidates_.erase(candidates_.begin());
  return Connect();
}

absl::Status Dialer::Redial() {
  if (++redials_ > kMaxRedials) return Unreachable("it closes every connection");
  return Connect();
}

absl::Status Dialer::SendHello() {
  const absl::Status error = ConnectError(socket_.get());
  if (!error.ok()) return TryNextAddress(error);
  transcript_.hello = EncodeHello({.purpose = rendezvous_->purpose,
                                   .generation = rendezvous_->generation,
                                   .from = rendezvous_->rank,
                                   .to = peer_->rank,
                                   .terms = rendezvous_->terms});
  stage_ = Stage::kAwaitingChallenge;
  return SendWhole(socket_.get(), transcript_.hello) ? absl::OkStatus() : Redial();
}

absl::Status Dialer::ReadChallenge() {
  if (!ReceiveSome(socket_.get(), transcript_.challenge, filled_)) return Redial();
  if (filled_ < kPreambleBytes) return absl::OkStatus();
  const std::optional<int> version = VersionOf(transcript_.challenge);
  if (!version) return Unreachable("what answers there is not a Muster rank");
  if (*version != kProtocolVersion) {
    return Error(
        absl::StatusCode::kFailedPrecondition,
        absl::StrFormat("it speaks protocol version %d, and this rank version %d (Muster %s); "
                        "all processes of a job must run the same release",
                        *version, kProtocolVersion, Release()));
  }
  if (filled_ < transcript_.challenge.size()) return absl::OkStatus();
  stage_ = Stage::kAwaitingAnswer;
  filled_ = 0;
  return SendWhole(socket_.get(), Prove(rendezvous_->token, transcript_)) ? absl::OkStatus()
                                                                          : Redial();
}

absl::Status Dialer::ReadAnswer() {
  if (!ReceiveSome(socket_.get(), answer_, filled_)) return Redial();
  if (filled_ < answer_.size()) return absl::OkStatus();
  const Answer answer = DecodeAnswer(answer_, rendezvous_->token, transcript_);
  switch (answer.verdict) {
    case HandshakeVerdict::kAccepted:
      stage_ = Stage::kAccepted;
      return absl::OkStatus();
    case HandshakeVerdict::kWrongToken:
      return Error(absl::StatusCode::kPermissionDenied,
                   "it has another token; give every rank of a job the same one (MUSTER_TOKEN)");
    case HandshakeVerdict::kWrongRank:
      return Error(absl::StatusCode::kFailedPrecondition,
                   absl::StrFormat("rank %d answers there; give every rank the same addresses, in "
                                   "the same order",
                                   answer.rank));
    case HandshakeVerdict::kOtherTerms:
      MUSTER_RETURN_IF_ERROR(CheckTerms(*rendezvous_, peer_->rank, answer.release, answer.terms));
      break;
    case HandshakeVerdict::kUnexpected:
      break;
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               absl::StrFormat("it waits for no connection from rank %d; check that no two "
                               "processes have that rank",
                               rendezvous_->rank));
}

absl::Status Dialer::Error(absl::StatusCode code, absl::string_view what) const {
  return CannotConnect(rendezvous_->rank, *peer_, code, what);
}

absl::Status Dialer::Unreachable(absl::string_view why) const {
  constexpr const char* kAdvice =
      ". Either that rank has exited, or it must advertise a host and port that this one can reach "
      "(MUSTER_ADVERTISED_HOST and MUSTER_ADVERTISED_PORT)";
  return Error(absl::StatusCode::kUnavailable, absl::StrCat(why, advise_ ? kAdvice : ""));
}

}  // namespace muster
