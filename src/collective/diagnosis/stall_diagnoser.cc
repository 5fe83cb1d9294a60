#include "collective/diagnosis/stall_diagnoser.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "base/time.h"

namespace muster {
namespace {

// A peer that died, or failed in its next call, may have done its part of this one. If nothing is
// due from it just now, the call goes on until the others pause for this long.
constexpr absl::Duration kTimeoutAfterLoss = absl::Milliseconds(500);

// A close reason is sent before the link closes, but on another connection or through other ranks.
constexpr absl::Duration kCloseReasonDelay = absl::Milliseconds(500);

// Ranks in different calls may each wait for frames that nobody sends. After this long they
// compare.
constexpr absl::Duration kCompareAfter = absl::Milliseconds(50);

// How long peers that are only waiting, as this rank is, have to say so.
constexpr absl::Duration kPingTime = absl::Milliseconds(250);

// How long the ranks further along have to name the silent one.
constexpr absl::Duration kBlameRequestTime = absl::Seconds(1);

bool IsSilent(const Peer* peer) {
  return peer->control == nullptr || (!peer->control->answered() && !peer->ended());
}

bool IsSilentAndAwaited(const Peer* peer) { return IsSilent(peer) && peer->queue.busy(); }

}  // namespace

StallDiagnoser::StallDiagnoser(PeerTable& peer_table, const CallContext& context,
                               absl::Duration timeout)
    : peer_table_(peer_table),
      context_(context),
      timeout_(timeout),
      began_(MonotonicNow()),
      deadline_(began_ + timeout) {}

std::optional<Failure> StallDiagnoser::Review() {
  const absl::Time now = MonotonicNow();
  if (const auto& idle_for = peer_table_.settings().peers_idle_for; idle_for && now >= deadline_) {
    deadline_ = now + timeout_ - idle_for();
  }
  next_review_ = deadline_;
  if (std::optional<Failure> failure = ReviewDepartures(now)) return failure;
  if (const absl::Status error = peer_table_.opener_error(); !error.ok())
    return OnUnreachable(error);

  std::optional<absl::Duration> blame_request;
  for (const Peer* peer : peer_table_.peers()) {
    if (std::optional<Failure> failure = Deadlock(context_, *peer)) return failure;
    if (peer->control == nullptr) continue;
    if (const std::optional<absl::Duration> asked = peer->control->TakeBlameRequest())
      blame_request = asked;
  }
  if (now >= deadline_) return OnTimeout();
  if (blame_request && !blame_requested_) {
    // More may have been heard meanwhile, so look again at once.
    next_review_ = now;
    return FindSilentPeer(*blame_request);
  }
  if (!compared_ && now >= began_ + kCompareAfter) CompareCalls();
  if (!compared_) next_review_ = std::min(next_review_, began_ + kCompareAfter);
  return std::nullopt;
}

std::optional<Failure> StallDiagnoser::ReviewDepartures(absl::Time now) {
  for (const Peer* peer : peer_table_.peers()) {
    if (!peer->ended()) continue;
    const std::optional<CloseReason>& close_reason = peer->control->close_reason();
    if (close_reason && Weigh(context_, *peer) != Evidence::kNone) return OnDeparture(*peer);
    if (close_reason && close_reason->code == absl::StatusCode::kOk) continue;
    next_review_ = std::min(next_review_, began_ + kTimeoutAfterLoss);
    if (now >= next_review_) return OnDeparture(*peer);
  }
  return std::nullopt;
}

// If any two ranks differ in a collective, then two that are next to each other do.
void StallDiagnoser::CompareCalls() {
  const Settings& settings = peer_table_.settings();
  for (const Peer* peer : peer_table_.peers()) {
    const int apart = std::abs(peer->position - settings.rank);
    const bool adjacent = apart == 1 || apart == settings.size() - 1;
    const bool has_messages = !context_.call.collective() && peer->queue.busy();
    // A peer in a message to this rank asks too, but perhaps before this rank has stopped.
    if (peer->control != nullptr && (adjacent || has_messages || peer->control->asked())) {
      peer->control->Ping();
    }
  }
  compared_ = true;
}

std::optional<Failure> StallDiagnoser::Listen(absl::Duration limit,
                                              absl::FunctionRef<bool()> enough) {
  const absl::Time deadline = MonotonicNow() + limit;
  for (absl::Time wake = absl::InfinitePast();; wake = deadline) {
    peer_table_.Poll(wake, context_);
    if (const Cancellation* cancelled = peer_table_.Cancelled()) {
      return LocalFailure(context_.name, cancelled->reason());
    }
    for (const Peer* peer : peer_table_.peers()) {
      if (Weigh(context_, *peer) > Evidence::kVanished) {
        return Departure(context_, *peer, peer_table_.peers());
      }
    }
    if (enough() || MonotonicNow() >= deadline) return std::nullopt;
  }
}

Failure StallDiagnoser::OnDeparture(const Peer& gone) {
  // One that vanished may have failed, and left, before its end of a new link was up.
  const auto explained = [&] {
    return gone.ended() && Weigh(context_, gone) != Evidence::kVanished;
  };
  std::optional<Failure> failure = Listen(kCloseReasonDelay, explained);
  return failure ? *std::move(failure) : Departure(context_, gone, peer_table_.peers());
}

Failure StallDiagnoser::OnUnreachable(const absl::Status& error) {
  const bool own_fault = !Blamed(error);
  return Listen(kCloseReasonDelay, [own_fault] { return own_fault; })
      .value_or(Unreachable(context_, error));
}

Failure StallDiagnoser::OnTimeout() {
  std::optional<Failure> failure = FindSilentPeer(timeout_);
  if (!failure) failure = Listen(kBlameRequestTime, [] { return false; });
  return failure ? *std::move(failure) : Stalled(context_, Laggard(), timeout_);
}

// The peers that this rank waits for may themselves be waiting. A ping tells them apart, and
// those that are waiting are asked to do the same.
std::optional<Failure> StallDiagnoser::FindSilentPeer(absl::Duration timeout) {
  blame_requested_ = true;
  for (const Peer* peer : peer_table_.peers()) {
    if (peer->control != nullptr) peer->control->Ping();
  }
  std::optional<Failure> failure = Listen(kPingTime, [this] {
    // The last silent rank of all need not be heard out.
    const std::span<Peer* const> peers = peer_table_.peers();
    const bool knows_all = std::ssize(peers) == peer_table_.settings().size() - 1;
    return std::ranges::none_of(peers, IsSilentAndAwaited) ||
           (knows_all && std::ranges::count_if(peers, IsSilent) == 1);
  });
  if (failure) return failure;
  if (IsSilentAndAwaited(&Laggard())) return Stalled(context_, Laggard(), timeout);
  for (const Peer* peer : peer_table_.peers()) {
    if (peer->queue.busy()) peer->control->RequestBlame(timeout);
  }
  return std::nullopt;
}

// The likeliest cause of a stall: a silent peer, that this rank waits for, and has not heard from.
const Peer& StallDiagnoser::Laggard() const {
  return **std::ranges::min_element(peer_table_.peers(), {}, [](const Peer* peer) {
    return std::tuple(!IsSilent(peer), !peer->queue.expecting(), !peer->queue.busy(),
                      peer->in_call && peer->queue.heard());
  });
}

}  // namespace muster
