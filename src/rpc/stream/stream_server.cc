#include "rpc/stream/stream_server.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <thread>
#include <unordered_map>

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/release.h"
#include "base/spin_wait.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "net/connection.h"
#include "rpc/stream/fork_check.h"
#include "rpc/stream/frames.h"

namespace muster {
namespace {

// How long a stream that has been closed waits for its client to take more of it, or to hang up.
// Closing a socket with bytes unread would reset it, and might lose the last frames.
constexpr absl::Duration kTimeToHangUp = absl::Seconds(10);

// A client that speaks again this soon is making calls in a row. The server then looks for the next
// for a while before it sleeps, which heartbeats never make it do.
constexpr absl::Duration kBurstGap = absl::Microseconds(200);

constexpr int kReadsPerTurn = 64;

class OneAnswer final : public StreamHandler {
 public:
  OneAnswer(ServerStream& stream, const Respond& respond) : stream_(stream), respond_(respond) {}

  bool OnMessage(std::string request) override {
    absl::StatusOr<std::string> answer = respond_(stream_.peer(), request);
    if (answer.ok()) stream_.Send(absl::Cord(*answer));
    stream_.Close(answer.status());
    return false;
  }

 private:
  ServerStream& stream_;
  const Respond& respond_;
};

class EpollServer;

// One connection. All but the methods of ServerStream are for the server's thread.
class Stream final : public ServerStream {
 public:
  Stream(EpollServer& server, Connection connection, SocketAddress peer)
      : server_(server),
        peer_(std::move(peer)),
        connection_(std::move(connection)),
        stage_(connection_.ssl() != nullptr ? Stage::kHandshaking : Stage::kOpening) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override { handler_.reset(); }

  const SocketAddress& peer() const override { return peer_; }
  void Send(absl::Cord message) override;
  void Close(const absl::Status& status) override;
  void Cancel() override;
  std::size_t unsent_bytes() const override;

  // Reads and writes what it can. False once it has ended.
  bool Advance(bool readable, absl::Time now);
  void Drain() { awaited_ = handler_ && handler_->Drain(); }
  bool delays_shutdown() const { return awaited_ || (method_ != nullptr && closing_); }

  int fd() const { return connection_.fd(); }
  std::uint32_t events() const { return events_; }  // What to wait for.
  absl::Time deadline() const { return deadline_; }
  void set_deadline(absl::Time deadline) { deadline_ = deadline; }
  bool in_burst() const { return in_burst_; }

 private:
  enum class Stage : std::uint8_t { kHandshaking, kOpening, kOpen };

  void Read(bool readable);
  bool Deliver(FrameReader::Progress progress);
  void Open(const Opening& opening);
  void Discard();
  bool Write(absl::Time now);
  void CloseWith(FrameKind kind, absl::string_view body);
  void AskForTurn();  // Needs the lock.

  EpollServer& server_;
  const SocketAddress peer_;
  Connection connection_;
  Stage stage_;
  FrameReader reader_;
  const StreamMethod* method_ = nullptr;  // Once it is admitted.
  std::unique_ptr<StreamHandler> handler_;
  std::uint32_t events_ = EPOLLIN;
  absl::Time deadline_ = absl::InfiniteFuture();
  absl::Time last_read_ = absl::InfinitePast();
  bool in_burst_ = false;
  bool hung_up_ = false;  // The client will send no more.
  bool lingering_ = false;
  bool awaited_ = false;

  mutable std::mutex mutex_;
  FrameWriter writer_;
  std::atomic<bool> has_turn_ = false;  // Write() is due to run.
  std::atomic<bool> closing_ = false;
  std::atomic<bool> cancelled_ = false;
};

class EpollServer final : public StreamServer {
 public:
  EpollServer(StreamService service, std::optional<ServerTls> tls, UniqueFd epoll, UniqueFd wake)
      : service_(std::move(service)),
        tls_(std::move(tls)),
        epoll_(std::move(epoll)),
        wake_(std::move(wake)),
        thread_([this] { Run(); }) {}
  EpollServer(const EpollServer&) = delete;
  EpollServer& operator=(const EpollServer&) = delete;

  ~EpollServer() override {
    Tell([this] { stopping_ = true; });
    thread_.join();
  }

  void Serve(UniqueFd socket, const SocketAddress& peer, bool tls) override {
    Tell([&] { arrivals_.push_back({std::move(socket), peer, tls}); });
  }

  void Drain(absl::Time deadline) override {
    Tell([this] { should_drain_ = true; });
    std::unique_lock lock(mutex_);
    while (!drained_ && MonotonicNow() < deadline) WaitUntil(drained_changed_, lock, deadline);
  }

  // From any thread.
  void GiveTurn(int fd) {
    Tell([&] { turns_.push_back(fd); });
  }

  const StreamMethod* Find(const std::string& name) const {
    auto method = std::ranges::find(service_.methods, name, &StreamMethod::name);
    if (method == service_.methods.end())
      method = std::ranges::find(service_.methods, std::string(), &StreamMethod::name);
    return method == service_.methods.end() ? nullptr : &*method;
  }

 private:
  struct Arrival {
    UniqueFd socket;
    SocketAddress peer;
    bool tls = false;
  };

  // Makes a change under the lock, and has the thread see it.
  template <typename Change>
  void Tell(const Change& change) {
    const std::lock_guard lock(mutex_);
    change();
    if (!has_news_.exchange(true) && std::this_thread::get_id() != own_thread_) {
      eventfd_write(wake_.get(), 1);
    }
  }

  void Run();
  bool TakeNews();
  absl::Time RunWhatIsDue();
  std::span<const epoll_event> Wait(absl::Time deadline);
  void Add(Arrival arrival);
  void Advance(int fd, bool readable);
  void Remove(const Stream& stream);

  const CoordinatorUse use_;
  const StreamService service_;
  const std::optional<ServerTls> tls_;
  const UniqueFd epoll_;
  const UniqueFd wake_;

  std::mutex mutex_;
  std::thread::id own_thread_;
  std::atomic<bool> has_news_ = false;
  std::vector<Arrival> arrivals_;
  std::vector<int> turns_;  // One may name a stream that has gone, which is harmless.
  bool should_drain_ = false;
  bool drained_ = false;
  bool stopping_ = false;
  std::condition_variable drained_changed_;

  // For the thread alone.
  std::optional<TlsServer> tls_server_;
  std::unordered_map<int, std::unique_ptr<Stream>> streams_;
  std::set<std::pair<absl::Time, int>> deadlines_;
  std::array<epoll_event, 256> events_ = {};
  SpinWait spin_;
  bool in_burst_ = false;
  bool draining_ = false;

  std::thread thread_;
};

void Stream::Send(absl::Cord message) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  writer_.Add(FrameKind::kMessage, std::move(message));
  AskForTurn();
}

void Stream::Close(const absl::Status& status) {
  std::string body(1, static_cast<char>(status.code()));
  absl::StrAppend(&body, status.message().substr(0, kMaxReasonBytes));
  CloseWith(FrameKind::kEnd, body);
}

void Stream::CloseWith(FrameKind kind, absl::string_view body) {
  const std::lock_guard lock(mutex_);
  if (closing_.exchange(true)) return;
  writer_.Add(kind, absl::Cord(body));
  AskForTurn();
}

void Stream::Cancel() {
  const std::lock_guard lock(mutex_);
  closing_ = cancelled_ = true;
  AskForTurn();
}

std::size_t Stream::unsent_bytes() const {
  const std::lock_guard lock(mutex_);
  return writer_.bytes();
}

void Stream::AskForTurn() {
  if (!has_turn_.exchange(true)) server_.GiveTurn(fd());
}

bool Stream::Advance(bool readable, absl::Time now) {
  has_turn_ = true;
  if (readable) in_burst_ = now - std::exchange(last_read_, now) < kBurstGap;
  if (stage_ == Stage::kHandshaking) {
    const std::optional<bool> done = connection_.Handshake();
    events_ = connection_.Watch(POLLIN).events;  // Epoll's bits are poll's.
    if (done != true) return done.has_value();
    stage_ = Stage::kOpening;
  }
  if (!closing_) {
    Read(readable);
  } else if (readable) {
    Discard();
  }
  return Write(now);
}

void Stream::Read(bool readable) {
  for (int reads = 0; reads < kReadsPerTurn && !closing_; ++reads) {
    if (!std::exchange(readable, false) && !reader_.has_more(connection_)) return;
    const absl::StatusOr<FrameReader::Progress> progress = reader_.Read(
        connection_, method_ != nullptr ? method_->max_message_bytes : Opening::kMaxBytes);
    if (!progress.ok() || !Deliver(*progress)) Close(progress.status());
  }
  if (!closing_) server_.GiveTurn(fd());
}

// Returns whether to read on.
bool Stream::Deliver(FrameReader::Progress progress) {
  using Progress = FrameReader::Progress;
  if (progress == Progress::kNone) return true;
  hung_up_ = progress == Progress::kClosed;
  if (hung_up_) return false;
  if (reader_.kind() != (handler_ ? FrameKind::kMessage : FrameKind::kOpen)) {
    Close(absl::InvalidArgumentError("a frame is out of place"));
    return false;
  }
  if (progress == Progress::kPartial) {
    return !handler_ || handler_->OnPartial(reader_.start(), reader_.size());
  }
  if (handler_) return handler_->OnMessage(reader_.TakeBody());
  Open(Opening::Parse(reader_.TakeBody()));
  return handler_ != nullptr;
}

void Stream::Open(const Opening& opening) {
  if (opening.release != Release()) return CloseWith(FrameKind::kOtherRelease, Release());
  const StreamMethod* const method = server_.Find(opening.method);
  if (method == nullptr) {
    return Close(absl::UnimplementedError("it has no method " + Quoted(opening.method)));
  }
  StreamRequest request = {peer_, opening.key, opening.job, connection_.ssl() != nullptr};
  if (request.tls) request.certificates = TlsServer::ChainShownTo(connection_.ssl());
  if (absl::Status refusal = method->admit ? method->admit(request) : absl::OkStatus();
      !refusal.ok()) {
    return Close(refusal);
  }
  stage_ = Stage::kOpen;
  method_ = method;
  deadline_ = absl::InfiniteFuture();
  if (method->open) handler_ = method->open(*this);
}

void Stream::Discard() {
  std::array<std::byte, 65536> unread;
  hung_up_ = !connection_.Receive(unread);
}

bool Stream::Write(absl::Time now) {
  std::unique_lock lock(mutex_);
  has_turn_ = false;
  if (cancelled_) return false;
  const std::size_t before = writer_.bytes();
  writer_.Flush(connection_);
  const bool moved = writer_.bytes() < before;
  const std::size_t unsent = writer_.frames();
  const bool closing = closing_;
  lock.unlock();

  events_ = (hung_up_ ? 0U : EPOLLIN) | (unsent > 0 ? EPOLLOUT : 0U);
  if (!closing) return method_ == nullptr || unsent <= method_->max_unsent_messages;
  handler_.reset();
  if (!std::exchange(lingering_, true) || moved) {
    deadline_ = method_ != nullptr ? now + kTimeToHangUp : std::min(deadline_, now + kTimeToHangUp);
  }
  if (unsent == 0 && moved) connection_.StopSending();
  return unsent > 0 || !hung_up_;
}

void EpollServer::Run() {
  pthread_setname_np(pthread_self(), "muster-streams");
  Tell([this] { own_thread_ = std::this_thread::get_id(); });
  while (TakeNews()) {
    const absl::Time due = RunWhatIsDue();
    for (const epoll_event& event : Wait(has_news_ ? absl::InfinitePast() : due)) {
      if (eventfd_t count = 0; event.data.fd == wake_.get()) {
        eventfd_read(wake_.get(), &count);
      } else {
        Advance(event.data.fd, /*readable=*/event.events != EPOLLOUT);
      }
    }
  }
  // One at a time, since the end of one may send to the others.
  while (!streams_.empty()) Remove(*streams_.begin()->second);
}

// False once it is to stop.
bool EpollServer::TakeNews() {
  if (!has_news_) return true;
  std::unique_lock lock(mutex_);
  has_news_ = false;
  std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  const std::vector<int> turns = std::exchange(turns_, {});
  const bool drains = std::exchange(should_drain_, false);
  const bool stops = stopping_;
  lock.unlock();

  for (const int fd : turns) Advance(fd, /*readable=*/false);
  for (Arrival& arrival : arrivals) Add(std::move(arrival));
  if (drains) {
    for (const auto& [fd, stream] : streams_) stream->Drain();
    draining_ = true;
  }
  return !stops;
}

// Returns when more is.
absl::Time EpollServer::RunWhatIsDue() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= MonotonicNow()) {
    Remove(*streams_.at(deadlines_.begin()->second));
  }
  absl::Time due = deadlines_.empty() ? absl::InfiniteFuture() : deadlines_.begin()->first;
  for (const auto& tick : service_.ticks) due = std::min(due, tick());

  const auto delays = [](const auto& entry) { return entry.second->delays_shutdown(); };
  if (draining_ && !has_news_ && std::ranges::none_of(streams_, delays)) {
    draining_ = false;
    const std::lock_guard lock(mutex_);
    drained_ = true;
    drained_changed_.notify_all();
  }
  return due;
}

std::span<const epoll_event> EpollServer::Wait(absl::Time deadline) {
  const auto wait = [this](int milliseconds) {
    return epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), milliseconds);
  };
  int count = 0;
  if (std::exchange(in_burst_, false) && !has_news_) {
    spin_.Reset();
    while (count == 0 && spin_.Pause(/*awaits_other_cores=*/false) && !spin_.core_is_shared()) {
      count = wait(0);
    }
  }
  if (count == 0) count = wait(PollTimeout(deadline));
  return std::span(events_).first(std::max(count, 0));
}

void EpollServer::Add(Arrival arrival) {
  const int fd = arrival.socket.get();
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  if ((arrival.tls && !tls_) || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return;
  }
  Connection connection(std::move(arrival.socket));
  if (arrival.tls) {
    connection.StartTls((tls_server_ ? *tls_server_ : tls_server_.emplace(*tls_)).Accept());
  }
  auto stream = std::make_unique<Stream>(*this, std::move(connection), std::move(arrival.peer));
  stream->set_deadline(MonotonicNow() + service_.time_to_open);
  deadlines_.emplace(stream->deadline(), fd);
  streams_[fd] = std::move(stream);
}

void EpollServer::Advance(int fd, bool readable) {
  const auto entry = streams_.find(fd);
  if (entry == streams_.end()) return;
  Stream& stream = *entry->second;
  const std::uint32_t events = stream.events();
  const absl::Time deadline = stream.deadline();
  const bool lives = stream.Advance(readable, MonotonicNow());
  if (stream.deadline() != deadline) {
    deadlines_.erase({deadline, fd});
    if (stream.deadline() != absl::InfiniteFuture()) deadlines_.emplace(stream.deadline(), fd);
  }
  if (!lives) return Remove(stream);
  in_burst_ |= readable && stream.in_burst();
  if (epoll_event event = {.events = stream.events(), .data = {.fd = fd}}; event.events != events) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, fd, &event);
  }
}

void EpollServer::Remove(const Stream& stream) {
  const int fd = stream.fd();
  // Closing would not do while a child that is about to exec has a copy of the socket.
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  deadlines_.erase({stream.deadline(), fd});
  streams_.erase(fd);
}

}  // namespace

decltype(StreamMethod::open) AnswerOnce(Respond respond) {
  return [respond = std::move(respond)](ServerStream& stream) {
    return std::make_unique<OneAnswer>(stream, respond);
  };
}

absl::StatusOr<std::unique_ptr<StreamServer>> StreamServer::Start(StreamService service,
                                                                  std::optional<ServerTls> tls) {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  epoll_event event = {.events = EPOLLIN, .data = {.fd = wake.get()}};
  if (!epoll.valid() || !wake.valid() ||
      epoll_ctl(epoll.get(), EPOLL_CTL_ADD, wake.get(), &event) != 0) {
    return ErrnoError("cannot wait for connections");
  }
  return std::make_unique<EpollServer>(std::move(service), std::move(tls), std::move(epoll),
                                       std::move(wake));
}

}  // namespace muster
