#include "net/acceptor.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "net/fork_guard.h"
#include "net/socket.h"

namespace muster {
namespace {

// Between batches the connections already held get their turn, however many strangers queue up.
constexpr int kAcceptBatch = 16;

// Frees the connections of hosts that vanished without closing them.
constexpr absl::Duration kMaxAge = absl::Minutes(10);

}  // namespace

Acceptor::Acceptor(UniqueFd socket) : socket_(std::move(socket)) {}

void Acceptor::KeepFromChildren() {
  MarkUninherited(socket_.get());
  fork_generation_ = ForkGeneration();
}

void Acceptor::Watch(std::vector<pollfd>& fds) const {
  for (const Connection& connection : connections_) {
    fds.push_back({.fd = connection.socket.get(), .events = POLLIN});
  }
  fds.push_back({.fd = socket_.get(), .events = POLLIN});
}

absl::Status Acceptor::Serve(const Admission& admission, bool& changed) {
  // The handle's own poll may be of connections that another has taken since.
  std::vector<pollfd> fds;
  Watch(fds);
  changed = poll(fds.data(), fds.size(), 0) > 0;
  const absl::Time now = MonotonicNow();
  for (std::size_t i = 0; i < connections_.size(); ++i) {
    Connection& connection = connections_[i];
    if (now - connection.accepted > kMaxAge ||
        (connection.stage == Stage::kOtherToken && !CheckProof(connection, admission)) ||
        (fds[i].revents != 0 && !Advance(connection, admission))) {
      connection.socket.Reset();
      changed = true;
    }
  }
  std::erase_if(connections_, [](const Connection& each) { return !each.socket.valid(); });
  absl::Status status = fds.back().revents != 0 ? AcceptSome(admission) : absl::OkStatus();
  if (changed) Evict(admission.peers);
  return status;
}

std::vector<Caller> Acceptor::Claim(const Admission& admission,
                                    absl::FunctionRef<bool(const Hello&)> wanted) {
  std::vector<Caller> callers;
  for (Connection& connection : connections_) {
    if (connection.stage != Stage::kParked) continue;
    Hello hello = DecodeHello(connection.transcript.hello);
    if (!wanted(hello)) continue;
    // It may have been parked for a handle that has another token.
    if (!IsProof(connection.proof, admission.token, connection.transcript)) {
      RefuseToken(connection);
      continue;
    }
    callers.push_back({.socket = std::move(connection.socket),
                       .hello = std::move(hello),
                       .transcript = connection.transcript});
  }
  std::erase_if(connections_, [](const Connection& each) { return !each.socket.valid(); });
  return callers;
}

bool Acceptor::Advance(Connection& connection, const Admission& admission) {
  if (connection.stage == Stage::kAwaitingHello) return ReadHello(connection);
  // After its proof a dialler sends nothing before the answer, so it has hung up.
  if (connection.stage != Stage::kAwaitingProof) return false;
  if (!ReceiveSome(connection.socket.get(), connection.proof, connection.filled)) return false;
  return connection.filled < connection.proof.size() || CheckProof(connection, admission);
}

bool Acceptor::ReadHello(Connection& connection) {
  Transcript& transcript = connection.transcript;
  if (!ReceiveSome(connection.socket.get(), transcript.hello, connection.filled)) return false;
  if (connection.filled < kPreambleBytes) return true;
  const std::optional<int> version = VersionOf(transcript.hello);
  if (!version) return false;
  const bool understood = *version == kProtocolVersion;
  if (understood && connection.filled < transcript.hello.size()) return true;

  // A dialler of another version gets a challenge too, and learns this one's from it.
  transcript.challenge = NewChallenge();
  connection.stage = Stage::kAwaitingProof;
  connection.filled = 0;
  return SendWhole(connection.socket.get(), transcript.challenge) && understood;
}

bool Acceptor::CheckProof(Connection& connection, const Admission& admission) {
  const bool proved = std::ranges::any_of(handles_, [&connection](const AcceptorHandle* handle) {
    return IsProof(connection.proof, handle->admission_.token, connection.transcript);
  });
  connection.stage = proved ? Stage::kParked : Stage::kOtherToken;
  if (proved || !admission.refuse_other_tokens) return true;
  RefuseToken(connection);
  return false;
}

void Acceptor::RefuseToken(Connection& connection) {
  ++wrong_tokens_;
  SendWhole(connection.socket.get(),
            EncodeAnswer({.verdict = HandshakeVerdict::kWrongToken}, "", {}));
  connection.socket.Reset();
}

absl::Status Acceptor::AcceptSome(const Admission& admission) {
  for (int i = 0; i < kAcceptBatch; ++i) {
    absl::StatusOr<UniqueFd> socket = AcceptTcp(socket_.get());
    if (!socket.ok()) {
      // Out of descriptors, which is reported even when no connection waits.
      return i > 0 || DropOldest(Stage::kAwaitingHello) ? absl::OkStatus() : socket.status();
    }
    if (!socket->valid()) break;
    Connection connection = {.socket = *std::move(socket), .accepted = MonotonicNow()};
    if (Advance(connection, admission)) connections_.push_back(std::move(connection));
  }
  return absl::OkStatus();
}

void Acceptor::Evict(std::size_t peers) {
  auto parked = static_cast<std::size_t>(
      std::ranges::count(connections_, Stage::kParked, &Connection::stage));
  for (; parked > kMaxParked + peers; --parked) DropOldest(Stage::kParked);
  while (connections_.size() - parked > kMaxUnproven + peers) {
    // A peer says hello as soon as it connects, so those that have not go first.
    if (!DropOldest(Stage::kAwaitingHello) && !DropOldest(Stage::kOtherToken)) {
      DropOldest(Stage::kAwaitingProof);
    }
  }
}

bool Acceptor::DropOldest(Stage stage) {
  const auto oldest = std::ranges::find(connections_, stage, &Connection::stage);
  if (oldest == connections_.end()) return false;
  connections_.erase(oldest);
  return true;
}

absl::StatusOr<std::unique_ptr<AcceptorHandle>> AcceptorHandle::Create(
    std::shared_ptr<Acceptor> acceptor, Admission admission) {
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake.valid()) return ErrnoError("cannot wait for peers");
  return std::unique_ptr<AcceptorHandle>(
      new AcceptorHandle(std::move(acceptor), std::move(admission), std::move(wake)));
}

AcceptorHandle::AcceptorHandle(std::shared_ptr<Acceptor> acceptor, Admission admission,
                               UniqueFd wake)
    : acceptor_(std::move(acceptor)), admission_(std::move(admission)), wake_(std::move(wake)) {
  const std::lock_guard lock(acceptor_->mutex_);
  acceptor_->handles_.push_back(this);
  // A caller that is parked already has nothing more to say.
  if (!acceptor_->connections_.empty()) eventfd_write(wake_.get(), 1);
}

AcceptorHandle::~AcceptorHandle() {
  const std::lock_guard lock(acceptor_->mutex_);
  std::erase(acceptor_->handles_, this);
}

void AcceptorHandle::Watch(std::vector<pollfd>& fds) const {
  fds.push_back({.fd = wake_.get(), .events = POLLIN});
  const std::lock_guard lock(acceptor_->mutex_);
  acceptor_->Watch(fds);
}

absl::StatusOr<std::vector<Caller>> AcceptorHandle::Serve(
    absl::FunctionRef<bool(const Hello&)> wanted) {
  const std::lock_guard lock(acceptor_->mutex_);
  eventfd_t rings = 0;
  eventfd_read(wake_.get(), &rings);
  bool changed = false;
  MUSTER_RETURN_IF_ERROR(acceptor_->Serve(admission_, changed));
  std::vector<Caller> callers = acceptor_->Claim(admission_, wanted);
  for (const AcceptorHandle* other : acceptor_->handles_) {
    if (other != this && (changed || !callers.empty())) eventfd_write(other->wake_.get(), 1);
  }
  return callers;
}

}  // namespace muster
