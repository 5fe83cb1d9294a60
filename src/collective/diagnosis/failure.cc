#include "collective/diagnosis/failure.h"

#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/text.h"
#include "base/time.h"
#include "net/rendezvous.h"

namespace muster {
namespace {

std::string Describe(const Peer& peer) {
  return absl::StrFormat("rank %d (%s)", peer.name, Printable(peer.address));
}

std::string InScene(const Scene& scene, absl::string_view what) {
  return absl::StrFormat("%s on rank %d: %s", scene.call.ToString(), scene.name, what);
}

Failure Observed(absl::StatusCode code, const std::string& message, int culprit) {
  return {.error = Blame({code, message}, culprit),
          .code_for_peers = code,
          .cause_for_peers = message,
          .blamed = culprit};
}

Failure OutOfStep(const Scene& scene, const Call& own, const Peer& peer, const Call& other) {
  const char* rule = own.collective() && other.collective()
                         ? "Every rank must make the same calls in the same order"
                         : "Each send must meet a receive of its type and length, in order";
  return Observed(
      absl::StatusCode::kFailedPrecondition,
      absl::StrFormat("out of step: rank %d called %s, but %s called %s. %s", scene.name,
                      own.ToString(), Describe(peer), other.ToString(), rule),
      peer.name);
}

// Whether `call` needs one that `other`, which is rank `name`, has not begun.
bool WaitsFor(const Call& call, const Stance& other, int name) {
  if (call.collective()) return call.number >= other.collectives;
  if (std::cmp_not_equal(call.detail, name)) return false;
  return call.number >= (call.operation == Operation::kSend ? other.receives : other.sends);
}

}  // namespace

Stance Scene::Toward(const Peer& peer) const {
  const bool only_sending = !call.collective() && !peer.lane.expecting() && peer.lane.unsent() != 0;
  return {.call = only_sending ? send : call,
          .collectives = collectives,
          .sends = peer.sends,
          .receives = peer.receives};
}

absl::Status CannotConnect(const Settings& settings, int position, absl::StatusCode code,
                           absl::string_view why) {
  return Blame({code, absl::StrFormat("rank %d cannot connect to rank %d at %s: %s",
                                      settings.NameOf(settings.rank), settings.NameOf(position),
                                      Printable(settings.addresses[position]), why)},
               settings.NameOf(position));
}

Failure LocalFailure(int name, const absl::Status& reason) {
  return {.error = reason,
          .cause_for_peers = absl::StrFormat("rank %d gave up: %s", name, reason.message()),
          .blamed = Blamed(reason).value_or(name)};
}

Failure Relayed(const std::string& message, const Farewell& farewell) {
  return {.error = Blame({farewell.code, message}, farewell.blamed),
          .code_for_peers = farewell.code,
          .cause_for_peers = farewell.cause,
          .blamed = farewell.blamed};
}

Failure Unreachable(const Scene& scene, const absl::Status& error) {
  const std::optional<int> culprit = Blamed(error);
  if (!culprit) return LocalFailure(scene.name, {error.code(), InScene(scene, error.message())});
  return Observed(error.code(), InScene(scene, error.message()), *culprit);
}

Failure WrongFrame(const Scene& scene, const Peer& peer) {
  const IncomingFrame& frame = peer.lane.incoming();
  if (!frame.arrived.plausible() || frame.arrived.call() == frame.due.call()) {
    return BrokenProtocol(scene, peer, "sent a malformed frame");
  }
  return OutOfStep(scene, scene.call.collective() ? frame.due.call() : scene.call, peer,
                   frame.arrived.call());
}

std::optional<Failure> Deadlock(const Scene& scene, const Peer& peer) {
  if (peer.control == nullptr || !peer.control->stance()) return std::nullopt;
  const Stance own = scene.Toward(peer);
  const Stance& other = *peer.control->stance();
  const bool same_turn =
      own.call.collective() && other.call.collective() && own.call.number == other.call.number;
  const bool stuck =
      same_turn ? own.call != other.call
                : WaitsFor(own.call, other, peer.name) && WaitsFor(other.call, own, scene.name);
  return stuck ? std::optional(OutOfStep(scene, own.call, peer, other.call)) : std::nullopt;
}

Failure BrokenProtocol(const Scene& scene, const Peer& peer, absl::string_view what) {
  return Observed(absl::StatusCode::kDataLoss,
                  InScene(scene, absl::StrCat(Describe(peer), " ", what)), peer.name);
}

Failure Stalled(const Scene& scene, const Peer& peer, absl::Duration timeout) {
  const bool heard = peer.in_call && peer.lane.heard();
  std::string what = absl::StrFormat("%s %s for %s", Describe(peer),
                                     heard ? "has been inactive" : "has not joined the call",
                                     HumanDuration(timeout));
  if (peer.control != nullptr && peer.control->answered() && peer.control->stance()) {
    absl::StrAppend(&what, ", and is itself waiting in ", peer.control->stance()->call.ToString());
  }
  return Observed(absl::StatusCode::kDeadlineExceeded,
                  InScene(scene, absl::StrCat(what, "; if it is only slow, raise the timeout")),
                  peer.name);
}

Evidence Weigh(const Scene& scene, const Peer& peer) {
  if (!peer.ended()) return Evidence::kNone;
  const std::optional<Farewell>& farewell = peer.control->farewell();
  if (!farewell) return peer.confirmed() ? Evidence::kDied : Evidence::kVanished;
  const bool collective = scene.call.collective();
  if (collective && farewell->next_call > scene.call.number) return Evidence::kNone;
  // A rank that has sent its last message may leave. If it has not, its link shows that.
  if (farewell->code == absl::StatusCode::kOk)
    return collective ? Evidence::kLeft : Evidence::kNone;
  return farewell->blamed == peer.name ? Evidence::kGaveUp : Evidence::kAccuses;
}

Failure Departure(const Scene& scene, const Peer& gone, std::span<Peer* const> peers) {
  const Peer* witness = &gone;
  for (const Peer* peer : peers) {
    if (Weigh(scene, *peer) > Weigh(scene, *witness)) witness = peer;
  }
  const std::optional<Farewell>& farewell = witness->control->farewell();
  if (!farewell || farewell->code == absl::StatusCode::kOk) {
    const char* what = farewell ? " closed its communicator without making this call"
                                : " died, or its connection broke";
    return Observed(absl::StatusCode::kUnavailable,
                    InScene(scene, absl::StrCat(Describe(*witness), what)), witness->name);
  }
  return Relayed(InScene(scene, farewell->cause), *farewell);
}

}  // namespace muster
