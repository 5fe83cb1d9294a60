#include "net/acceptor.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "net/fork_guard.h"
#include "net/socket.h"
#include "net/token.h"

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
  for (const Pending& pending : pending_) fds.push_back(pending.connection.Watch(POLLIN));
  fds.push_back({.fd = socket_.get(), .events = POLLIN});
}

absl::Status Acceptor::Serve(const Admission& admission, bool& changed) {
  // The handle's own poll may be of connections that another has taken since.
  std::vector<pollfd> fds;
  Watch(fds);
  changed = poll(fds.data(), fds.size(), 0) > 0;
  const absl::Time now = MonotonicNow();
  for (std::size_t i = 0; i < pending_.size(); ++i) {
    Pending& pending = pending_[i];
    const Stage before = pending.stage;
    if (now - pending.accepted > kMaxAge ||
        (fds[i].revents != 0 ? !Advance(pending, admission)
                             : before == Stage::kOtherToken && !ChooseKey(pending, admission))) {
      pending.connection = {};
    }
    changed |= !pending.connection.valid() || pending.stage != before;
  }
  std::erase_if(pending_, [](const Pending& each) { return !each.connection.valid(); });
  absl::Status status = fds.back().revents != 0 ? AcceptSome(admission) : absl::OkStatus();
  if (changed) Evict(admission.peers);
  return status;
}

std::vector<Caller> Acceptor::Claim(const LinkKey& key,
                                    absl::FunctionRef<bool(const Hello&)> wanted) {
  std::vector<Caller> callers;
  for (Pending& pending : pending_) {
    // It may have been parked for a handle that has another token.
    if (pending.stage != Stage::kParked || pending.tls->key_name() != key.name) continue;
    Hello hello = DecodeHello(pending.hello);
    if (wanted(hello)) callers.push_back({std::move(pending.connection), std::move(hello)});
  }
  std::erase_if(pending_, [](const Pending& each) { return !each.connection.valid(); });
  return callers;
}

bool Acceptor::Advance(Pending& pending, const Admission& admission) {
  // A dialler sends nothing while it waits for this end, so it has hung up.
  if (pending.stage == Stage::kOtherToken || pending.stage == Stage::kParked) return false;
  if (!pending.proved) {
    const std::optional<bool> done = pending.connection.Handshake();
    if (!done) return false;
    if (pending.tls->awaits_key()) return ChooseKey(pending, admission);
    pending.proved = *done;
    if (!pending.proved) return true;
  }
  if (!pending.connection.ReceiveSome(pending.hello, pending.filled)) return false;
  if (pending.filled == pending.hello.size()) pending.stage = Stage::kParked;
  return true;
}

bool Acceptor::ChooseKey(Pending& pending, const Admission& admission) {
  const auto handle = std::ranges::find_if(handles_, [&pending](const AcceptorHandle* each) {
    return each->key_.name == pending.tls->key_name();
  });
  pending.stage = handle != handles_.end() ? Stage::kHandshaking : Stage::kOtherToken;
  if (handle != handles_.end()) {
    pending.tls->Admit((*handle)->key_);
  } else if (admission.refuse_other_tokens) {
    ++wrong_tokens_;
    pending.tls->Refuse();
  } else {
    return true;
  }
  return pending.connection.Handshake().has_value();
}

absl::Status Acceptor::AcceptSome(const Admission& admission) {
  for (int i = 0; i < kAcceptBatch; ++i) {
    absl::StatusOr<UniqueFd> socket = AcceptTcp(socket_.get());
    if (!socket.ok()) {
      // Out of descriptors, which is reported even when no connection waits.
      return i > 0 || DropOldest(Stage::kSilent) ? absl::OkStatus() : socket.status();
    }
    if (!socket->valid()) break;
    Pending pending = {.connection = Connection(*std::move(socket)), .accepted = MonotonicNow()};
    pending.connection.StartTls(pending.tls->Accept());
    if (Advance(pending, admission)) pending_.push_back(std::move(pending));
  }
  return absl::OkStatus();
}

void Acceptor::Evict(std::size_t peers) {
  auto parked =
      static_cast<std::size_t>(std::ranges::count(pending_, Stage::kParked, &Pending::stage));
  for (; parked > kMaxParked + peers; --parked) DropOldest(Stage::kParked);
  while (pending_.size() - parked > kMaxUnproven + peers) {
    // A peer names its key as soon as it connects, so those that have not go first.
    if (!DropOldest(Stage::kSilent) && !DropOldest(Stage::kOtherToken)) {
      DropOldest(Stage::kHandshaking);
    }
  }
}

bool Acceptor::DropOldest(Stage stage) {
  const auto oldest = std::ranges::find(pending_, stage, &Pending::stage);
  if (oldest == pending_.end()) return false;
  pending_.erase(oldest);
  return true;
}

absl::StatusOr<std::unique_ptr<AcceptorHandle>> AcceptorHandle::Create(
    std::shared_ptr<Acceptor> acceptor, Admission admission) {
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(acceptor->fd()));
  MUSTER_RETURN_IF_ERROR(CheckTokenFor(bound, admission.token));
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake.valid()) return ErrnoError("cannot wait for peers");
  return std::unique_ptr<AcceptorHandle>(
      new AcceptorHandle(std::move(acceptor), std::move(admission), std::move(wake)));
}

AcceptorHandle::AcceptorHandle(std::shared_ptr<Acceptor> acceptor, Admission admission,
                               UniqueFd wake)
    : acceptor_(std::move(acceptor)),
      admission_(std::move(admission)),
      key_(LinkKey::Of(admission_.token)),
      wake_(std::move(wake)) {
  const std::lock_guard lock(acceptor_->mutex_);
  acceptor_->handles_.push_back(this);
  // A caller that is parked already has nothing more to say.
  if (!acceptor_->pending_.empty()) eventfd_write(wake_.get(), 1);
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
  std::vector<Caller> callers = acceptor_->Claim(key_, wanted);
  for (const AcceptorHandle* other : acceptor_->handles_) {
    if (other != this && (changed || !callers.empty())) eventfd_write(other->wake_.get(), 1);
  }
  return callers;
}

}  // namespace muster
