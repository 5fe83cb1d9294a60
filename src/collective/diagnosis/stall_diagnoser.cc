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
constexpr absl::Duration kPatienceAfterLoss = absl::Milliseconds(500);

// A farewell is sent before the link closes, but on another connection or through other ranks.
constexpr absl::Duration kFarewellDelay = absl::Milliseconds(500);

// Ranks in different calls may each wait for frames that nobody sends. After this long they
// compare.
constexpr absl::Duration kCompareAfter = absl::Milliseconds(50);

// How long peers that are only waiting, as this rank is, have to say so.
constexpr absl::Duration kRollCallTime = absl::Milliseconds(250);

// How long the ranks further along have to name the silent one.
constexpr absl::Duration kInquiryTime = absl::Seconds(1);

bool IsSilent(const Peer* peer) {
  return peer->control == nullptr || (!peer->control->answered() && !peer->ended());
}

bool IsSilentAndAwaited(const Peer* peer) { return IsSilent(peer) && peer->lane.busy(); }

}  // namespace

Inquest::Inquest(PeerRoster& roster, const Scene& scene, absl::Duration timeout)
    : roster_(roster),
      scene_(scene),
      timeout_(timeout),
      began_(MonotonicNow()),
      deadline_(began_ + timeout) {}

std::optional<Failure> Inquest::Review() {
  const absl::Time now = MonotonicNow();
  if (const auto& idle_for = roster_.settings().peers_idle_for; idle_for && now >= deadline_) {
    deadline_ = now + timeout_ - idle_for();
  }
  next_review_ = deadline_;
  if (std::optional<Failure> failure = ReviewDepartures(now)) return failure;
  if (const absl::Status error = roster_.opener_error(); !error.ok()) return OnUnreachable(error);

  std::optional<absl::Duration> inquiry;
  for (const Peer* peer : roster_.peers()) {
    if (std::optional<Failure> failure = Deadlock(scene_, *peer)) return failure;
    if (peer->control == nullptr) continue;
    if (const std::optional<absl::Duration> asked = peer->control->TakeInquiry()) inquiry = asked;
  }
  if (now >= deadline_) return OnTimeout();
  if (inquiry && !inquired_) {
    // More may have been heard meanwhile, so look again at once.
    next_review_ = now;
    return FindSilentPeer(*inquiry);
  }
  if (!compared_ && now >= began_ + kCompareAfter) CompareCalls();
  if (!compared_) next_review_ = std::min(next_review_, began_ + kCompareAfter);
  return std::nullopt;
}

std::optional<Failure> Inquest::ReviewDepartures(absl::Time now) {
  for (const Peer* peer : roster_.peers()) {
    if (!peer->ended()) continue;
    const std::optional<Farewell>& farewell = peer->control->farewell();
    if (farewell && Weigh(scene_, *peer) != Evidence::kNone) return OnDeparture(*peer);
    if (farewell && farewell->code == absl::StatusCode::kOk) continue;
    next_review_ = std::min(next_review_, began_ + kPatienceAfterLoss);
    if (now >= next_review_) return OnDeparture(*peer);
  }
  return std::nullopt;
}

// If any two ranks differ in a collective, then two that are next to each other do.
void Inquest::CompareCalls() {
  const Settings& settings = roster_.settings();
  for (const Peer* peer : roster_.peers()) {
    const int apart = std::abs(peer->position - settings.rank);
    const bool adjacent = apart == 1 || apart == settings.size() - 1;
    const bool has_messages = !scene_.call.collective() && peer->lane.busy();
    // A peer in a message to this rank asks too, but perhaps before this rank has stopped.
    if (peer->control != nullptr && (adjacent || has_messages || peer->control->asked())) {
      peer->control->CallRoll();
    }
  }
  compared_ = true;
}

std::optional<Failure> Inquest::Listen(absl::Duration patience, absl::FunctionRef<bool()> enough) {
  const absl::Time deadline = MonotonicNow() + patience;
  for (absl::Time wake = absl::InfinitePast();; wake = deadline) {
    roster_.Poll(wake, scene_);
    if (const Cancellation* cancelled = roster_.Cancelled()) {
      return LocalFailure(scene_.name, cancelled->reason());
    }
    for (const Peer* peer : roster_.peers()) {
      if (Weigh(scene_, *peer) > Evidence::kVanished) {
        return Departure(scene_, *peer, roster_.peers());
      }
    }
    if (enough() || MonotonicNow() >= deadline) return std::nullopt;
  }
}

Failure Inquest::OnDeparture(const Peer& gone) {
  // One that vanished may have failed, and left, before its end of a new link was up.
  const auto explained = [&] { return gone.ended() && Weigh(scene_, gone) != Evidence::kVanished; };
  std::optional<Failure> failure = Listen(kFarewellDelay, explained);
  return failure ? *std::move(failure) : Departure(scene_, gone, roster_.peers());
}

Failure Inquest::OnUnreachable(const absl::Status& error) {
  const bool own_fault = !Blamed(error);
  return Listen(kFarewellDelay, [own_fault] { return own_fault; })
      .value_or(Unreachable(scene_, error));
}

Failure Inquest::OnTimeout() {
  std::optional<Failure> failure = FindSilentPeer(timeout_);
  if (!failure) failure = Listen(kInquiryTime, [] { return false; });
  return failure ? *std::move(failure) : Stalled(scene_, Laggard(), timeout_);
}

// The peers that this rank waits for may themselves be waiting. A roll call tells them apart, and
// those that are waiting are asked to do the same.
std::optional<Failure> Inquest::FindSilentPeer(absl::Duration timeout) {
  inquired_ = true;
  for (const Peer* peer : roster_.peers()) {
    if (peer->control != nullptr) peer->control->CallRoll();
  }
  std::optional<Failure> failure = Listen(kRollCallTime, [this] {
    // The last silent rank of all need not be heard out.
    const std::span<Peer* const> peers = roster_.peers();
    const bool knows_all = std::ssize(peers) == roster_.settings().size() - 1;
    return std::ranges::none_of(peers, IsSilentAndAwaited) ||
           (knows_all && std::ranges::count_if(peers, IsSilent) == 1);
  });
  if (failure) return failure;
  if (IsSilentAndAwaited(&Laggard())) return Stalled(scene_, Laggard(), timeout);
  for (const Peer* peer : roster_.peers()) {
    if (peer->lane.busy()) peer->control->Inquire(timeout);
  }
  return std::nullopt;
}

// The likeliest cause of a stall: a silent peer, that this rank waits for, and has not heard from.
const Peer& Inquest::Laggard() const {
  return **std::ranges::min_element(roster_.peers(), {}, [](const Peer* peer) {
    return std::tuple(!IsSilent(peer), !peer->lane.expecting(), !peer->lane.busy(),
                      peer->in_call && peer->lane.heard());
  });
}

}  // namespace muster
