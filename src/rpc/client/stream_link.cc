#include "rpc/client/stream_link.h"

#include <utility>

#include "base/status.h"

namespace muster {
namespace {

constexpr absl::Duration kGoodbyeTimeout = absl::Seconds(1);

}  // namespace

StreamLink::StreamLink(std::vector<HostPort> coordinators, ClientStream::Options options,
                       Handler& handler)
    : coordinators_(std::move(coordinators)), options_(std::move(options)), handler_(handler) {}

void StreamLink::Start() {
  if (coordinators_.size() > 1)
    watch_.emplace(coordinators_, options_.token, [this] { OnElected(); });
  thread_ = std::thread([this] { Run(); });
}

void StreamLink::Stop() {
  if (!thread_.joinable()) return;
  {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    // The coordinator answers by ending the stream, once it has read all that was sent.
    if (stream_ != nullptr) stream_->CloseGently();
    changed_.wait_for(lock, absl::ToChronoMilliseconds(kGoodbyeTimeout),
                      [&] { return stream_ == nullptr; });
    if (stream_ != nullptr) stream_->Cancel();
  }
  thread_.join();
  watch_.reset();
}

void StreamLink::Send(absl::Cord message) {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Send(std::move(message));
}

void StreamLink::Redial() {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Cancel();
}

void StreamLink::OnElected() {
  const std::lock_guard lock(mutex_);
  elected_ = true;
  if (stream_ != nullptr) stream_->Cancel();
  changed_.notify_all();
}

void StreamLink::Run() {
  while (handler_.OnDisconnected(Attempt())) {
    const absl::Duration pause = retry_.Next();
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, absl::ToChronoMicroseconds(pause),
                          [&] { return stopping_ || elected_; })) {
      if (stopping_) return;
      retry_.Reset();
      elected_ = false;
    } else if (watch_ && !admitted_) {
      watch_->Doubt();
    }
  }
}

absl::StatusOr<SocketAddress> StreamLink::Target() {
  if (watch_) return watch_->leader();
  // Each time, since the name may not exist yet, or may have moved.
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses,
                          Resolve(coordinators_.front()));
  return addresses[failures_ % addresses.size()];
}

absl::Status StreamLink::Attempt() {
  admitted_ = false;
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress address, Target());
  ClientStream stream(address, options_);
  if (!Publish(&stream)) stream.Cancel();
  absl::Status why = Follow(stream);
  Publish(nullptr);
  if (admitted_) {
    retry_.Reset();
  } else {
    ++failures_;
  }
  return why;
}

// Returns why the stream ended.
absl::Status StreamLink::Follow(ClientStream& stream) {
  while (true) {
    const ClientStream::Event event = stream.Next(handler_.OnTick());
    if (event == ClientStream::Event::kEnded) return stream.status();
    if (event == ClientStream::Event::kOpened) handler_.OnConnected(stream.address());
    if (event != ClientStream::Event::kMessage) continue;
    const absl::StatusOr<bool> admits = handler_.OnBytes(stream.TakeMessage());
    if (!admits.ok()) return WithContext(admits.status(), "it sent a bad message");
    admitted_ |= *admits;
  }
}

// Returns whether the stream is still wanted.
bool StreamLink::Publish(ClientStream* stream) {
  const std::lock_guard lock(mutex_);
  stream_ = stream;
  changed_.notify_all();
  return !stopping_ && !elected_;
}

}  // namespace muster
