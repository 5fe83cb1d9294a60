#include "streams.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/release.h"
#include "base/status.h"
#include "base/time.h"
#include "net/certificates.h"
#include "net/encryption.h"
#include "net/keys.h"
#include "net/socket.h"
#include "net/token.h"
#include "rpc/stream/frames.h"

namespace muster {

// A ClientStream would take a second descriptor, and could not be waited for with the others.
class Streams::Impl {
 public:
  Impl(const SocketAddress& address, const char* method, int count, Handler& handler)
      : address_(address), count_(count), handler_(handler) {
    const std::string token = FindToken().value().secret;
    if (EncryptionOfProcess() == Encryption::kAlways) {
      tls_.emplace(ClientTls{AuthorityOf(token), {}, kCoordinatorName});
    }
    opening_ = {Release(), method, DeriveHexKey(token, tls_ ? kTlsCallKey : kPlainCallKey)};
  }

  absl::Status Run(const std::function<bool()>& done) {
    const absl::Time deadline = MonotonicNow() + kWaitTimeout;
    while (!done()) {
      if (MonotonicNow() >= deadline)
        return absl::DeadlineExceededError("the coordinator is stuck");
      while (std::ssize(streams_) < count_ && unanswered_ < kMostUnanswered) {
        MUSTER_RETURN_IF_ERROR(Dial());
      }
      while (!timers_.empty() && timers_.begin()->first <= MonotonicNow()) {
        const int index = timers_.extract(timers_.begin()).value().second;
        streams_[index].timer = absl::InfiniteFuture();
        if (streams_[index].connection.valid()) handler_.OnTime(index);
      }
      std::array<epoll_event, 256> events;
      const int ready =
          epoll_wait(epoll_.get(), events.data(), events.size(),
                     PollTimeout(timers_.empty() ? deadline : timers_.begin()->first));
      for (const epoll_event& event : std::span(events).first(std::max(ready, 0))) {
        const int index = static_cast<int>(event.data.u32);
        MUSTER_RETURN_IF_ERROR(WithContext(Advance(index), absl::StrCat("connection ", index)));
      }
    }
    return absl::OkStatus();
  }

  void Send(int index, absl::Cord message) {
    streams_[index].writer.Add(FrameKind::kMessage, std::move(message));
    Flush(index);
  }

  void WakeAt(int index, absl::Time time) {
    absl::Time& timer = streams_[index].timer;
    if (time >= timer) return;
    timers_.erase({std::exchange(timer, time), index});
    timers_.emplace(time, index);
  }

  void Cut(int index) { streams_[index].connection = {}; }

 private:
  static constexpr absl::Duration kWaitTimeout = absl::Minutes(2);
  // One thread plays them all, and must find time for the heartbeats of those that are open.
  static constexpr int kMostUnanswered = 256;

  struct Stream {
    Connection connection;
    FrameReader reader;
    FrameWriter writer;
    absl::Time timer = absl::InfiniteFuture();
    std::uint32_t events = EPOLLOUT;
    bool open = false;
    bool answered = false;
  };

  absl::Status Dial() {
    MUSTER_ASSIGN_OR_RETURN(UniqueFd socket, StartConnect(address_));
    Stream& stream = streams_.emplace_back(Stream{Connection(std::move(socket))});
    if (tls_) stream.connection.StartTls(tls_->Connect(kStreamAlpn));
    Watch(EPOLL_CTL_ADD, static_cast<int>(streams_.size()) - 1);
    ++unanswered_;
    return absl::OkStatus();
  }

  void Watch(int operation, int index) {
    epoll_event event = {streams_[index].events, {.u32 = static_cast<std::uint32_t>(index)}};
    epoll_ctl(epoll_.get(), operation, streams_[index].connection.fd(), &event);
  }

  void Flush(int index) {
    Stream& stream = streams_[index];
    stream.writer.Flush(stream.connection);
    const std::uint32_t events = stream.writer.frames() > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN;
    if (std::exchange(stream.events, events) != events) Watch(EPOLL_CTL_MOD, index);
  }

  absl::Status Advance(int index) {
    Stream& stream = streams_[index];
    Flush(index);
    if (!stream.open) {
      MUSTER_RETURN_IF_ERROR(ConnectError(stream.connection.fd()));
      const std::optional<bool> done = tls_ ? stream.connection.Handshake() : true;
      if (!done) return absl::UnavailableError("the TLS handshake failed");
      if (!*done) return absl::OkStatus();
      stream.open = true;
      stream.writer.Add(FrameKind::kOpen, opening_.Serialize());
      handler_.OnOpened(index);
      Flush(index);
      return absl::OkStatus();
    }
    do {
      using Progress = FrameReader::Progress;
      MUSTER_ASSIGN_OR_RETURN(const Progress progress,
                              stream.reader.Read(stream.connection, SIZE_MAX));
      if (progress == Progress::kClosed) return absl::UnavailableError("it has ended");
      if (progress != Progress::kWhole) continue;
      std::string body = stream.reader.TakeBody();
      if (stream.reader.kind() != FrameKind::kMessage) return absl::AbortedError(body);
      if (!std::exchange(stream.answered, true)) --unanswered_;
      MUSTER_RETURN_IF_ERROR(handler_.OnMessage(index, std::move(body)));
    } while (stream.reader.has_more(stream.connection));
    return absl::OkStatus();
  }

  const SocketAddress address_;
  const int count_;
  Handler& handler_;
  std::optional<TlsClient> tls_;
  Opening opening_;
  const UniqueFd epoll_{epoll_create1(EPOLL_CLOEXEC)};
  std::deque<Stream> streams_;
  std::set<std::pair<absl::Time, int>> timers_;
  int unanswered_ = 0;
};

Streams::Streams(const SocketAddress& address, const char* method, int count, Handler& handler)
    : impl_(std::make_unique<Impl>(address, method, count, handler)) {}

Streams::~Streams() = default;

absl::Status Streams::Run(const std::function<bool()>& done) { return impl_->Run(done); }
void Streams::Send(int stream, absl::Cord message) { impl_->Send(stream, std::move(message)); }
void Streams::WakeAt(int stream, absl::Time time) { impl_->WakeAt(stream, time); }
void Streams::Cut(int stream) { impl_->Cut(stream); }

}  // namespace muster
