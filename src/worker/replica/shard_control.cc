#include "worker/replica/shard_control.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "net/rendezvous.h"
#include "worker/replica/shard_codec.h"

namespace muster {
namespace {

static_assert(std::endian::native == std::endian::little, "lengths travel as they lie in memory");

constexpr std::uint32_t kMaxMessageBytes = 512U << 20U;  // Room for the most ranks' addresses.
constexpr std::size_t kMaxUnread = 16;                   // Calls and orders come one at a time.
constexpr int kPulsesPerLimit = 5;

// A failure is left for the reading end to find, after what the mate has sent.
void SendSome(int socket, std::string& unsent) {
  const ssize_t size = send(socket, unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (size >= 0) {
    unsent.erase(0, static_cast<std::size_t>(size));
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent.clear();
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Crew>> Crew::Start(std::vector<Mate> mates, Options options) {
  UniqueFd wake;
  if (!mates.empty()) {
    wake.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wake.valid()) return ErrnoError("cannot make an eventfd");
  }
  return std::unique_ptr<Crew>(new Crew(std::move(mates), std::move(options), std::move(wake)));
}

Crew::Crew(std::vector<Mate> mates, Options options, UniqueFd wake)
    : options_(std::move(options)), wake_(std::move(wake)), next_pulse_(MonotonicNow()) {
  for (Mate& mate : mates) {
    lines_.push_back(
        {.rank = mate.rank, .socket = std::move(mate.socket), .last_heard = next_pulse_});
  }
  if (!lines_.empty()) thread_ = std::thread([this] { Run(); });
}

Crew::~Crew() {
  if (!thread_.joinable()) return;
  Quit(absl::CancelledError("the program ended its loop"));
  thread_.join();
}

void Crew::Send(const CrewMessage& message) {
  if (lines_.empty()) return;
  const std::lock_guard lock(mutex_);
  if (failure_.ok()) Post(message);
}

absl::StatusOr<CrewMessage> Crew::Next(std::size_t mate) {
  std::unique_lock lock(mutex_);
  std::deque<CrewMessage>& inbox = lines_[mate].inbox;
  while (inbox.empty()) {
    MUSTER_RETURN_IF_ERROR(failure_);
    MUSTER_RETURN_IF_ERROR(WaitInterruptibly(changed_, lock, absl::InfiniteFuture()));
  }
  CrewMessage message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

void Crew::Watch(std::uint64_t round, std::shared_ptr<Cancellation> links) {
  if (lines_.empty()) return;
  const std::lock_guard lock(mutex_);
  PassOnBreak();
  if (last_break_.round == round) links->Cancel(absl::CancelledError(last_break_.reason));
  if (!failure_.ok()) links->Cancel(absl::CancelledError(failure_.message()));
  round_ = round;
  links_ = std::move(links);
  eventfd_write(wake_.get(), 1);
}

void Crew::Quit(const absl::Status& reason) {
  if (lines_.empty()) return;
  const std::lock_guard lock(mutex_);
  Fail(reason, absl::AbortedError(absl::StrFormat("rank %d of this replica dropped out: %s",
                                                  options_.rank, reason.message())));
}

void Crew::Run() {
  pthread_setname_np(pthread_self(), "muster-crew");
  absl::Status error;
  while (error.ok()) error = Turn();
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) return;  // This rank has quit.
    Fail(error, error);
  }
  options_.on_failure(error);
}

absl::Status Crew::Turn() {
  std::vector<pollfd> entries;
  std::shared_ptr<Cancellation> links;
  {
    const std::lock_guard lock(mutex_);
    MUSTER_RETURN_IF_ERROR(failure_);
    PassOnBreak();
    for (Line& line : lines_) {
      if (!line.unsent.empty()) SendSome(line.socket.get(), line.unsent);
      const int events = line.unsent.empty() ? POLLIN : POLLIN | POLLOUT;
      entries.push_back({line.socket.get(), static_cast<std::int16_t>(events), 0});
    }
    links = links_;
  }
  entries.push_back({wake_.get(), POLLIN, 0});
  if (links) entries.push_back({links->fd(), POLLIN, 0});
  poll(entries.data(), entries.size(), PollTimeout(next_pulse_));
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
  for (std::size_t mate = 0; mate < lines_.size(); ++mate) {
    if (entries[mate].revents != 0) MUSTER_RETURN_IF_ERROR(Read(mate));
  }

  const absl::Time now = MonotonicNow();
  if (now < next_pulse_) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(CheckSilence(now));
  next_pulse_ = now + options_.silence_limit / kPulsesPerLimit;
  Send(options_.pulse());
  return absl::OkStatus();
}

absl::Status Crew::Read(std::size_t mate) {
  Line& line = lines_[mate];
  std::array<char, 16384> piece;  // NOLINT(*-member-init)
  const ssize_t size = recv(line.socket.get(), piece.data(), piece.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return absl::OkStatus();
  if (size <= 0) return Lost(line, "has gone");
  line.last_heard = MonotonicNow();
  line.unparsed.append(piece.data(), static_cast<std::size_t>(size));

  for (std::uint32_t length = 0; line.unparsed.size() >= sizeof length;) {
    std::memcpy(&length, line.unparsed.data(), sizeof length);
    if (length > kMaxMessageBytes) return Lost(line, "sent a message of " + HumanBytes(length));
    if (line.unparsed.size() < sizeof length + length) break;
    auto message = ParseCrewMessage(absl::string_view(line.unparsed).substr(sizeof length, length));
    if (!message.ok()) {
      return Lost(line, absl::StrFormat("sent a bad message (%s)", message.status().message()));
    }
    line.unparsed.erase(0, sizeof length + length);
    if (*message) MUSTER_RETURN_IF_ERROR(Accept(mate, **std::move(message)));
  }
  return absl::OkStatus();
}

absl::Status Crew::Accept(std::size_t mate, CrewMessage message) {
  Line& line = lines_[mate];
  if (const auto* parting = std::get_if<Parting>(&message)) {
    return parting->reason.ok() ? Lost(line, "has gone") : parting->reason;
  }
  if (const auto* pulse = std::get_if<Pulse>(&message)) {
    options_.on_pulse(mate, *pulse);
    return absl::OkStatus();
  }
  const std::lock_guard lock(mutex_);
  if (const auto* break_off = std::get_if<Break>(&message)) {
    if (break_off->round > last_break_.round) last_break_ = *break_off;
    if (links_ && break_off->round == round_) {
      links_->Cancel(absl::CancelledError(break_off->reason));
    }
    return absl::OkStatus();
  }
  if (line.inbox.size() == kMaxUnread) return Lost(line, "sent messages out of turn");
  line.inbox.push_back(std::move(message));
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status Crew::CheckSilence(absl::Time now) {
  // If this process did not run either, as after Ctrl-Z, the silence says nothing.
  const bool overslept = now - next_pulse_ > options_.silence_limit / 4;
  for (Line& line : lines_) {
    if (overslept) line.last_heard = now;
    if (now - line.last_heard >= options_.silence_limit) {
      return Lost(line, "sent no heartbeat for " + HumanDuration(options_.silence_limit));
    }
  }
  return absl::OkStatus();
}

absl::Status Crew::Lost(const Line& line, absl::string_view how) const {
  return Blame(absl::AbortedError(absl::StrFormat(
                   "rank %d %s, and its replica cannot go on without it", line.rank, how)),
               line.rank);
}

void Crew::Post(const CrewMessage& message) {
  const std::string bytes = SerializeCrewMessage(message);
  const auto length = std::bit_cast<std::array<char, 4>>(static_cast<std::uint32_t>(bytes.size()));
  for (Line& line : lines_) {
    line.unsent.append(length.data(), length.size()).append(bytes);
    SendSome(line.socket.get(), line.unsent);
    if (!line.unsent.empty()) eventfd_write(wake_.get(), 1);
  }
}

void Crew::PassOnBreak() {
  if (!links_ || !links_->cancelled() || !failure_.ok()) return;
  Post(Break{round_, std::string(std::exchange(links_, nullptr)->reason().message())});
}

void Crew::Fail(const absl::Status& error, const absl::Status& for_mates) {
  if (!failure_.ok()) return;
  failure_ = error;
  Post(Parting{for_mates});
  for (const Line& line : lines_) shutdown(line.socket.get(), SHUT_WR);
  if (links_) links_->Cancel(absl::CancelledError(error.message()));
  eventfd_write(wake_.get(), 1);
  changed_.notify_all();
}

}  // namespace muster
