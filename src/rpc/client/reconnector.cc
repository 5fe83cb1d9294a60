#include "rpc/client/reconnector.h"

#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "rpc/client/dial.h"
#include "rpc/client/leader_watch.h"

namespace muster {

Reconnector::Reconnector(std::vector<HostPort> addresses, bool elected,
                         ClientStream::Options options)
    : addresses_(std::move(addresses)), elected_(elected), stream_options_(std::move(options)) {}

Reconnector::~Reconnector() = default;

void Reconnector::Start() {
  stopping_ = leader_changed_ = false;
  if (elected_) {
    watch_ = std::make_unique<LeaderWatch>(addresses_, stream_options_.credential,
                                           [this] { OnElection(); });
  }
  thread_ = std::thread([this] { Run(); });
}

void Reconnector::Stop(absl::Duration grace) {
  if (!thread_.joinable()) return;
  {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    // The coordinator answers by ending the stream, once it has read all that was sent.
    if (stream_ != nullptr) stream_->CloseGently();
    changed_.wait_for(lock, absl::ToChronoMilliseconds(grace), [&] { return stream_ == nullptr; });
    if (stream_ != nullptr) stream_->Cancel();
  }
  thread_.join();
  watch_.reset();
}

void Reconnector::Send(absl::Cord message) {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Send(std::move(message));
}

void Reconnector::Redial() {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Cancel();
}

void Reconnector::FollowElections(bool on) {
  const std::lock_guard lock(mutex_);
  follows_elections_ = on;
}

void Reconnector::OnElection() {
  const std::lock_guard lock(mutex_);
  if (!follows_elections_) return;
  leader_changed_ = true;
  if (stream_ != nullptr) stream_->Cancel();
  changed_.notify_all();
}

void Reconnector::Run() {
  Backoff backoff = DialBackoff();
  // A handshake that has lost bytes never ends, and must not outlast the heartbeat timeout. One
  // that only waits for a busy coordinator gets longer each time.
  Backoff handshakes(absl::Seconds(1), kLongestHandshake);
  while (true) {
    const absl::Duration allowed = stream_options_.handshake_timeout = handshakes.Next();
    const absl::Time began = MonotonicNow();
    const Outcome outcome = Attempt();
    if (outcome == Outcome::kGiveUp) return;
    if (outcome == Outcome::kServed || MonotonicNow() - began < allowed / 2) handshakes.Reset();
    if (outcome == Outcome::kServed) backoff.Reset();
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoMicroseconds(backoff.NextWithJitter()),
                      [&] { return stopping_ || leader_changed_; });
    if (stopping_) return;
    if (std::exchange(leader_changed_, false)) {
      backoff.Reset();
    } else if (watch_ && outcome == Outcome::kFailed) {
      lock.unlock();
      watch_->Doubt();
    }
  }
}

absl::StatusOr<std::vector<SocketAddress>> Reconnector::Targets() {
  std::unique_lock lock(mutex_);
  const bool asks_watch = watch_ && follows_elections_;
  lock.unlock();
  // Each time, since a name may not exist yet, or may have moved.
  if (!asks_watch) return ResolveAll(addresses_);
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress leader, watch_->leader());
  return std::vector{leader};
}

bool Reconnector::IsWanted() {
  const std::lock_guard lock(mutex_);
  return !stopping_ && !leader_changed_;
}

bool Reconnector::Publish(ClientStream* stream) {
  const std::lock_guard lock(mutex_);
  stream_ = stream;
  changed_.notify_all();
  return !stopping_ && !leader_changed_;
}

}  // namespace muster
