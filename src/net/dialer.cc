#include "net/dialer.h"

#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"
#include "net/token.h"

namespace muster {
namespace {

// A crowded listener drops a connection now and then, and a bad network damages one. A forwarder to
// nowhere drops them all.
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
  return connection_.Watch(stage_ == Stage::kConnecting ? POLLOUT : POLLIN);
}

absl::StatusOr<Connection> Dialer::Advance() {
  if (stage_ == Stage::kConnecting) {
    MUSTER_RETURN_IF_ERROR(StartTls());
  } else {
    MUSTER_RETURN_IF_ERROR(stage_ == Stage::kHandshaking ? Handshake() : ReadAnswer());
  }
  return stage_ == Stage::kAccepted ? std::move(connection_) : Connection();
}

absl::Status Dialer::Connect() {
  stage_ = Stage::kConnecting;
  filled_ = 0;
  absl::StatusOr<UniqueFd> socket = StartConnect(candidates_.front());
  if (!socket.ok()) return TryNextAddress(socket.status());
  connection_ = Connection(*std::move(socket));
  return absl::OkStatus();
}

// A listener is bound before its address is shared, so there is no point in waiting for it.
absl::Status Dialer::TryNextAddress(const absl::Status& error) {
  if (candidates_.size() == 1) return Unreachable(error.message());
  candidates_.erase(candidates_.begin());
  return Connect();
}

absl::Status Dialer::Redial() {
  if (++redials_ <= kMaxRedials) return Connect();
  return Unreachable(connection_.damaged() ? "what answers there is not a Muster rank"
                                           : "it closes every connection");
}

absl::Status Dialer::StartTls() {
  const absl::Status error = ConnectError(connection_.fd());
  if (!error.ok()) return TryNextAddress(error);
  tls_ = std::make_unique<LinkTls>();
  connection_.StartTls(tls_->Dial(LinkKey::Of(rendezvous_->token)));
  stage_ = Stage::kHandshaking;
  return Handshake();
}

absl::Status Dialer::Handshake() {
  const std::optional<bool> done = connection_.Handshake();
  if (tls_->refused()) {
    return Error(absl::StatusCode::kPermissionDenied,
                 absl::StrCat("it has another token; ", kSameTokenAdvice));
  }
  if (!done) return Redial();
  if (!*done) return absl::OkStatus();
  stage_ = Stage::kAwaitingAnswer;
  const HelloBytes hello = EncodeHello({.purpose = rendezvous_->purpose,
                                        .generation = rendezvous_->generation,
                                        .from = rendezvous_->rank,
                                        .to = peer_->rank,
                                        .encryption = rendezvous_->encryption,
                                        .local_port = LocalPortWithinHost(connection_),
                                        .terms = rendezvous_->terms});
  return connection_.SendWhole(hello) ? absl::OkStatus() : Redial();
}

absl::Status Dialer::ReadAnswer() {
  if (!connection_.ReceiveSome(answer_, filled_)) return Redial();
  if (filled_ < answer_.size()) return absl::OkStatus();
  const Answer answer = DecodeAnswer(answer_);
  switch (answer.verdict) {
    case HandshakeVerdict::kAccepted:
      if (answer.plain) connection_.StopTls();
      stage_ = Stage::kAccepted;
      return absl::OkStatus();
    case HandshakeVerdict::kWrongRank:
      return Error(absl::StatusCode::kFailedPrecondition,
                   absl::StrFormat("rank %d answers there; give every rank the same addresses, in "
                                   "the same order",
                                   answer.rank));
    case HandshakeVerdict::kOtherTerms:
      MUSTER_RETURN_IF_ERROR(CheckTerms(*rendezvous_, peer_->rank, answer.release, answer.terms));
      break;
    case HandshakeVerdict::kUnexpected:
      if (redials_ == 0) break;
      return Error(absl::StatusCode::kUnavailable, "the connection that it accepted has broken");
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
