#include "rpc/client/leader_watch.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "base/time.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/codec/methods.h"
#include "rpc/grpc/channel.h"

namespace muster {
namespace {

constexpr absl::Duration kYoung = absl::Seconds(3);  // A stream that is too new to be doubted.
constexpr absl::Duration kEchoInterval = absl::Seconds(2);

}  // namespace

LeaderWatch::LeaderWatch(std::vector<HostPort> coordinators, const std::string& token,
                         std::function<void()> on_elected)
    : options_{.method = kLeadMethod, .token = token}, on_elected_(std::move(on_elected)) {
  for (HostPort& coordinator : coordinators) {
    posts_.push_back({.coordinator = std::move(coordinator),
                      .trouble = absl::UnavailableError("it has not answered yet")});
  }
  for (Post& post : posts_) threads_.emplace_back([this, &post] { Keep(post); });
}

LeaderWatch::~LeaderWatch() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    for (const Post& post : posts_) {
      if (post.stream != nullptr) post.stream->Cancel();
    }
  }
  stopped_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

absl::StatusOr<SocketAddress> LeaderWatch::leader() const {
  const std::lock_guard lock(mutex_);
  if (chosen_ != nullptr) return chosen_->claim->address;
  const auto refused = [](const Post& post) { return IsRefusal(post.trouble); };
  if (std::ranges::all_of(posts_, refused)) return posts_.front().trouble;
  const auto describe = [](std::string* out, const Post& post) {
    absl::StrAppend(out, post.coordinator.ToString(), ": ",
                    post.trouble.ok() ? "it stands by" : post.trouble.message());
  };
  return absl::UnavailableError(
      absl::StrCat("none leads (", absl::StrJoin(posts_, "; ", describe), ")"));
}

void LeaderWatch::Doubt() {
  const std::lock_guard lock(mutex_);
  for (const Post& post : posts_) {
    if (post.stream != nullptr && MonotonicNow() - post.dialled > kYoung) post.stream->Cancel();
  }
}

void LeaderWatch::Keep(Post& post) {
  RetryPause pause;
  for (std::size_t failures = 0;;) {
    const absl::StatusOr<std::vector<SocketAddress>> numbers = Resolve(post.coordinator);
    const absl::Time dialled = MonotonicNow();
    const absl::Status why =
        numbers.ok() ? Listen(post, (*numbers)[failures % numbers->size()]) : numbers.status();
    std::unique_lock lock(mutex_);
    // One that was open for a while has most likely ended for an election.
    if (post.trouble.ok() && MonotonicNow() - dialled > absl::Milliseconds(100)) {
      pause.Reset();
    } else {
      ++failures;
    }
    post.trouble = why;
    if (stopped_.wait_for(lock, absl::ToChronoMicroseconds(pause.Next()),
                          [&] { return stopping_; }))
      return;
  }
}

absl::Status LeaderWatch::Listen(Post& post, const SocketAddress& address) {
  ClientStream stream(address, options_);
  std::unique_lock lock(mutex_);
  if (stopping_) return absl::CancelledError();
  post.stream = &stream;
  post.dialled = MonotonicNow();
  lock.unlock();
  using Event = ClientStream::Event;
  bool heard = true;
  for (Event event = Event::kNone; event != Event::kEnded;) {
    event = stream.Next(MonotonicNow() + kEchoInterval);
    if (v1::Term term; event == Event::kMessage && term.ParseFromString(stream.TakeMessage())) {
      heard = true;
      if (!term.echo()) Note(post, {address, term.number()});
    } else if (event == Event::kNone) {
      Sound(post, std::exchange(heard, false));
    } else if (event == Event::kOpened) {
      heard = true;
      const std::lock_guard opened(mutex_);
      if (!IsRefusal(post.trouble)) post.trouble = absl::OkStatus();
    }
  }
  lock.lock();
  post.stream = nullptr;
  post.claim.reset();
  if (chosen_ != &post) return stream.status();
  chosen_ = nullptr;
  for (const Post& other : posts_) {
    if (other.claim && (chosen_ == nullptr || other.claim->term > chosen_->claim->term))
      chosen_ = &other;
  }
  return stream.status();
}

// A standby's host may have restarted without closing the stream, which would hide its election.
void LeaderWatch::Sound(const Post& post, bool heard) {
  v1::Term echo;
  echo.set_echo(true);
  const std::lock_guard lock(mutex_);
  if (chosen_ == &post || !post.trouble.ok()) return;
  if (heard) {
    post.stream->Send(absl::Cord(echo.SerializeAsString()));
  } else {
    post.stream->Cancel();
  }
}

void LeaderWatch::Note(Post& post, Claim claim) {
  {
    const std::lock_guard lock(mutex_);
    const bool later = chosen_ == nullptr || claim.term > chosen_->claim->term;
    post.claim = std::move(claim);
    post.trouble = absl::OkStatus();
    if (!later) return;
    chosen_ = &post;
  }
  on_elected_();
}

}  // namespace muster
