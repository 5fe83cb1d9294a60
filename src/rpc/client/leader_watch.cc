#include "rpc/client/leader_watch.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "base/time.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/client/stream_link.h"
#include "rpc/codec/methods.h"

namespace muster {
namespace {

constexpr absl::Duration kYoung = absl::Seconds(3);  // A stream that is too new to be doubted.
constexpr absl::Duration kEchoInterval = absl::Seconds(2);

}  // namespace

// One of the coordinators, and the stream to it.
struct LeaderWatch::Candidate final : StreamLink::Handler {
  Candidate(LeaderWatch& owner, const HostPort& coordinator, const Credential& credential)
      : watch(owner), name(coordinator), link({coordinator}, {kLeadMethod, credential}, *this) {}

  void OnConnected(const SocketAddress& coordinator) override {
    const std::lock_guard lock(watch.mutex_);
    address = coordinator;
    if (!IsRefusal(trouble)) trouble = absl::OkStatus();
    heard = true;
    next_echo = MonotonicNow() + kEchoInterval;
    SendEcho();  // Its answer resets the link's backoff, so an election is heard of at once.
  }

  absl::StatusOr<bool> OnBytes(const std::string& bytes) override {
    v1::Term wire;
    if (!wire.ParseFromString(bytes)) return absl::InternalError("it is malformed");
    std::unique_lock lock(watch.mutex_);
    heard = true;
    trouble = absl::OkStatus();
    if (wire.echo()) return true;
    term = wire.number();
    if (!TakeLeadIfLater()) return true;
    lock.unlock();
    watch.on_elected_();
    return true;
  }

  bool OnDisconnected(const absl::Status& why) override {
    const std::lock_guard lock(watch.mutex_);
    trouble = why;
    term.reset();
    dialled = next_echo = absl::InfiniteFuture();
    if (watch.leader_ != this) return true;
    watch.leader_ = nullptr;
    for (const auto& other : watch.candidates_) other->TakeLeadIfLater();
    return true;
  }

  // A standby's node may have restarted without closing the stream, which would hide its election.
  absl::Time OnTick() override {
    const absl::Time now = MonotonicNow();
    const std::lock_guard lock(watch.mutex_);
    dialled = std::min(dialled, now);
    if (now < next_echo) return next_echo;
    if (watch.leader_ != this) std::exchange(heard, false) ? SendEcho() : link.Redial();
    return next_echo = now + kEchoInterval;
  }

  bool TakeLeadIfLater() const {
    const bool later = term && (watch.leader_ == nullptr || term > watch.leader_->term);
    if (later) watch.leader_ = this;
    return later;
  }

  void SendEcho() {
    v1::Term echo;
    echo.set_echo(true);
    link.Send(absl::Cord(echo.SerializeAsString()));
  }

  LeaderWatch& watch;
  const HostPort name;
  std::optional<SocketAddress> address;
  std::optional<std::uint64_t> term;  // Set while it claims to lead.
  // Why the last stream ended, until another has opened.
  absl::Status trouble = absl::UnavailableError("it has not answered yet");
  absl::Time dialled = absl::InfiniteFuture();
  absl::Time next_echo = absl::InfiniteFuture();
  bool heard = false;
  StreamLink link;
};

LeaderWatch::LeaderWatch(const std::vector<HostPort>& coordinators, const Credential& credential,
                         std::function<void()> on_elected)
    : on_elected_(std::move(on_elected)) {
  for (const HostPort& coordinator : coordinators) {
    candidates_.push_back(std::make_unique<Candidate>(*this, coordinator, credential));
  }
  for (const auto& candidate : candidates_) candidate->link.Start();
}

LeaderWatch::~LeaderWatch() {
  for (const auto& candidate : candidates_) candidate->link.Stop(/*grace=*/absl::ZeroDuration());
}

absl::StatusOr<SocketAddress> LeaderWatch::leader() const {
  const std::lock_guard lock(mutex_);
  if (leader_ != nullptr) return *leader_->address;
  const auto refused = [](const auto& candidate) { return IsRefusal(candidate->trouble); };
  if (std::ranges::all_of(candidates_, refused)) return candidates_.front()->trouble;
  const auto describe = [](std::string* out, const auto& candidate) {
    absl::StrAppend(out, candidate->name.ToString(), ": ",
                    candidate->trouble.ok() ? "it stands by" : candidate->trouble.message());
  };
  return absl::UnavailableError(
      absl::StrCat("none leads (", absl::StrJoin(candidates_, "; ", describe), ")"));
}

void LeaderWatch::Doubt() {
  const std::lock_guard lock(mutex_);
  for (const auto& candidate : candidates_) {
    if (MonotonicNow() - candidate->dialled > kYoung) candidate->link.Redial();
  }
}

}  // namespace muster
