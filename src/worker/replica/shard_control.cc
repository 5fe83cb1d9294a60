#include "worker/replica/shard_control.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "muster/communicator.h"
#include "worker/replica/supervisor_link.h"

namespace muster {
namespace {

static_assert(std::endian::native == std::endian::little, "lengths travel as they lie in memory");

constexpr std::uint32_t kMaxMessageBytes = 512U << 20U;  // Room for the most ranks' addresses.
constexpr std::size_t kMaxUnread = 16;                   // Calls and commands come one at a time.
constexpr int kHeartbeatsPerLimit = 5;

// A failure is left for the reading end to find, after what the peer has sent.
void SendSome(Connection& connection, std::string& unsent) {
  unsent.erase(0, connection.Send(std::as_bytes(std::span(unsent))).value_or(unsent.size()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardControl>> ShardControl::Start(std::vector<Peer> peers,
                                                                  Options options) {
  UniqueFd wake;
  if (!peers.empty()) {
    wake.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wake.valid()) return ErrnoError("cannot make an eventfd");
  }
  return std::unique_ptr<ShardControl>(
      new ShardControl(std::move(peers), std::move(options), std::move(wake)));
}

ShardControl::ShardControl(std::vector<Peer> peers, Options options, UniqueFd wake)
    : options_(std::move(options)), wake_(std::move(wake)), next_heartbeat_(MonotonicNow()) {
  for (Peer& peer : peers) {
    others_.push_back({.rank = peer.rank,
                       .connection = std::move(peer.connection),
                       .last_heard = next_heartbeat_});
  }
  if (!others_.empty()) thread_ = std::thread([this] { Run(); });
}

ShardControl::~ShardControl() {
  if (!thread_.joinable()) return;
  Quit(absl::CancelledError("the program ended its loop"));
  thread_.join();
}

void ShardControl::Send(const shard::Message& message) {
  if (others_.empty()) return;
  const std::lock_guard lock(mutex_);
  if (failure_.ok()) Post(message);
}

absl::StatusOr<shard::Message> ShardControl::Next(std::size_t peer) {
  std::unique_lock lock(mutex_);
  std::deque<shard::Message>& inbox = others_[peer].inbox;
  while (inbox.empty()) {
    MUSTER_RETURN_IF_ERROR(failure_);
    MUSTER_RETURN_IF_ERROR(WaitInterruptibly(changed_, lock, absl::InfiniteFuture()));
  }
  shard::Message message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

void ShardControl::Watch(std::uint64_t round, std::shared_ptr<Cancellation> links) {
  if (others_.empty()) return;
  const std::lock_guard lock(mutex_);
  PassOnAbort();
  if (last_abort_.round == round) links->Cancel(absl::CancelledError(last_abort_.reason));
  if (!failure_.ok()) links->Cancel(absl::CancelledError(failure_.message()));
  round_ = round;
  links_ = std::move(links);
  eventfd_write(wake_.get(), 1);
}

void ShardControl::Quit(const absl::Status& reason) {
  if (others_.empty()) return;
  const std::lock_guard lock(mutex_);
  Fail(reason, absl::AbortedError(absl::StrFormat("rank %d of this replica dropped out: %s",
                                                  options_.rank, reason.message())));
}

void ShardControl::Run() {
  pthread_setname_np(pthread_self(), "muster-shards");
  absl::Status error;
  while (error.ok()) error = Turn();
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) return;  // This rank has quit.
    if (BlamedRank(error)) SupervisorLink::NoteShardLost(std::string(error.message()));
    Fail(error, error);
  }
  options_.on_failure(error);
}

absl::Status ShardControl::Turn() {
  std::vector<pollfd> entries;
  std::shared_ptr<Cancellation> links;
  {
    const std::lock_guard lock(mutex_);
    MUSTER_RETURN_IF_ERROR(failure_);
    PassOnAbort();
    for (Other& other : others_) {
      if (!other.unsent.empty()) SendSome(other.connection, other.unsent);
      const int events = other.unsent.empty() ? POLLIN : POLLIN | POLLOUT;
      entries.push_back(other.connection.Watch(static_cast<std::int16_t>(events)));
    }
    links = links_;
  }
  entries.push_back({wake_.get(), POLLIN, 0});
  if (links) entries.push_back({links->fd(), POLLIN, 0});
  WaitReadyUninterruptibly(entries, next_heartbeat_);
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  for (std::size_t peer = 0; peer < others_.size(); ++peer) {
    if (entries[peer].revents != 0) MUSTER_RETURN_IF_ERROR(Read(peer));
  }

  const absl::Time now = MonotonicNow();
  if (now < next_heartbeat_) return absl::OkStatus();
  detector_.NoteRunning(now);
  for (const Other& other : others_) {
    if (now < detector_.Deadline(other.last_heard)) continue;
    return Lost(other, "sent no heartbeat for " + HumanDuration(options_.silence_limit));
  }
  next_heartbeat_ = now + options_.silence_limit / kHeartbeatsPerLimit;
  Send(options_.heartbeat());
  return absl::OkStatus();
}

absl::Status ShardControl::Read(std::size_t peer) {
  Other& other = others_[peer];
  std::array<char, 16384> piece;  // NOLINT(*-member-init)
  const Connection::Moved moved =
      other.connection.Receive(std::as_writable_bytes(std::span(piece)));
  if (!moved) return Lost(other, "has gone");
  if (*moved == 0) return absl::OkStatus();
  other.last_heard = MonotonicNow();
  other.unparsed.append(piece.data(), *moved);

  for (std::uint32_t length = 0; other.unparsed.size() >= sizeof length;) {
    std::memcpy(&length, other.unparsed.data(), sizeof length);
    if (length > kMaxMessageBytes) return Lost(other, "sent a message of " + HumanBytes(length));
    if (other.unparsed.size() < sizeof length + length) break;
    auto message = shard::Parse(absl::string_view(other.unparsed).substr(sizeof length, length));
    if (!message.ok()) {
      return Lost(other, absl::StrFormat("sent a bad message (%s)", message.status().message()));
    }
    other.unparsed.erase(0, sizeof length + length);
    MUSTER_RETURN_IF_ERROR(Accept(peer, *std::move(message)));
  }
  return absl::OkStatus();
}

absl::Status ShardControl::Accept(std::size_t peer, shard::Message message) {
  Other& other = others_[peer];
  if (const auto* goodbye = std::get_if<shard::Goodbye>(&message)) {
    return goodbye->reason.ok() ? Lost(other, "has gone") : goodbye->reason;
  }
  if (const auto* heartbeat = std::get_if<shard::Heartbeat>(&message)) {
    options_.on_heartbeat(peer, *heartbeat);
    return absl::OkStatus();
  }
  const std::lock_guard lock(mutex_);
  if (const auto* links_aborted = std::get_if<shard::LinksAborted>(&message)) {
    if (links_aborted->round > last_abort_.round) last_abort_ = *links_aborted;
    if (links_ && links_aborted->round == round_) {
      links_->Cancel(absl::CancelledError(links_aborted->reason));
    }
    return absl::OkStatus();
  }
  if (other.inbox.size() == kMaxUnread) return Lost(other, "sent messages out of turn");
  other.inbox.push_back(std::move(message));
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status ShardControl::Lost(const Other& other, absl::string_view how) const {
  return Blame(absl::AbortedError(absl::StrFormat(
                   "rank %d %s, and its replica cannot go on without it", other.rank, how)),
               other.rank);
}

void ShardControl::Post(const shard::Message& message) {
  const std::string bytes = shard::Serialize(message);
  const auto length = std::bit_cast<std::array<char, 4>>(static_cast<std::uint32_t>(bytes.size()));
  for (Other& other : others_) {
    other.unsent.append(length.data(), length.size()).append(bytes);
    SendSome(other.connection, other.unsent);
    if (!other.unsent.empty()) eventfd_write(wake_.get(), 1);
  }
}

void ShardControl::PassOnAbort() {
  if (!links_ || !links_->cancelled() || !failure_.ok()) return;
  Post(
      shard::LinksAborted{round_, std::string(std::exchange(links_, nullptr)->reason().message())});
}

void ShardControl::Fail(const absl::Status& error, const absl::Status& for_peers) {
  if (!failure_.ok()) return;
  failure_ = error;
  Post(shard::Goodbye{for_peers});
  for (const Other& other : others_) other.connection.StopSending();
  if (links_) links_->Cancel(absl::CancelledError(error.message()));
  eventfd_write(wake_.get(), 1);
  changed_.notify_all();
}

}  // namespace muster
