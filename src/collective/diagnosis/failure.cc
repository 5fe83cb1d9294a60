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

std::string InContext(const CallContext& context, absl::string_view what) {
  return absl::StrFormat("%s on rank %d: %s", context.call.ToString(), context.name, what);
}

Failure Observed(absl::StatusCode code, const std::string& message, int culprit) {
  return Relayed(message, {.code = code, .blamed = culprit, .cause = message});
}

Failure OutOfStep(const CallContext& context, const Call& own, const Peer& peer,
                  const Call& other) {
  const char* rule = own.collective() && other.collective()
                         ? "Every rank must make the same calls in the same order"
                         : "Each send must meet a receive of its type and length, in order";
  return Observed(
      absl::StatusCode::kFailedPrecondition,
      absl::StrFormat("out of step: rank %d called %s, but %s called %s. %s", context.name,
                      own.ToString(), Describe(peer), other.ToString(), rule),
      peer.name);
}

// Whether `call` needs one that `other`, which is rank `name`, has not begun.
bool WaitsFor(const Call& call, const PeerProgress& other, int name) {
  if (call.collective()) return call.number >= other.collectives;
  if (std::cmp_not_equal(call.detail, name)) return false;
  return call.number >= (call.operation == Operation::kSend ? other.receives : other.sends);
}

}  // namespace

PeerProgress CallContext::Toward(const Peer& peer) const {
  const bool only_sending =
      !call.collective() && !peer.queue.expecting() && peer.queue.unsent() != 0;
  return {.call = only_sending ? send : call,
          .collectives = collectives,
          .sends = peer.sends,
          .receives = peer.receives};
}

Failure LocalFailure(int name, const absl::Status& reason) {
  return {reason,
          {.code = absl::StatusCode::kUnavailable,
           .blamed = Blamed(reason).value_or(name),
           .cause = absl::StrFormat("rank %d gave up: %s", name, reason.message())}};
}

Failure Relayed(const std::string& message, const CloseReason& close_reason) {
  return {Blame({close_reason.code, message}, close_reason.blamed), close_reason};
}

Failure Unreachable(const CallContext& context, const absl::Status& error) {
  const std::optional<int> culprit = Blamed(error);
  if (!culprit)
    return LocalFailure(context.name, {error.code(), InContext(context, error.message())});
  return Observed(error.code(), InContext(context, error.message()), *culprit);
}

Failure WrongFrame(const CallContext& context, const Peer& peer) {
  const IncomingFrame& frame = peer.queue.incoming();
  if (!frame.arrived.plausible() || frame.arrived.call() == frame.due.call()) {
    return BrokenProtocol(context, peer, "sent a malformed frame");
  }
  return OutOfStep(context, context.call.collective() ? frame.due.call() : context.call, peer,
                   frame.arrived.call());
}

std::optional<Failure> Deadlock(const CallContext& context, const Peer& peer) {
  if (peer.control == nullptr || !peer.control->peer_progress()) return std::nullopt;
  const PeerProgress own = context.Toward(peer);
  const PeerProgress& other = *peer.control->peer_progress();
  const bool same_turn =
      own.call.collective() && other.call.collective() && own.call.number == other.call.number;
  const bool stuck =
      same_turn ? own.call != other.call
                : WaitsFor(own.call, other, peer.name) && WaitsFor(other.call, own, context.name);
  return stuck ? std::optional(OutOfStep(context, own.call, peer, other.call)) : std::nullopt;
}

Failure BrokenProtocol(const CallContext& context, const Peer& peer, absl::string_view what) {
  return Observed(absl::StatusCode::kDataLoss,
                  InContext(context, absl::StrCat(Describe(peer), " ", what)), peer.name);
}

Failure Damaged(const CallContext& context, const Peer& peer) {
  return Observed(
      absl::StatusCode::kUnavailable,
      InContext(context, absl::StrCat("the network has damaged the traffic with ", Describe(peer))),
      peer.name);
}

Failure Stalled(const CallContext& context, const Peer& peer, absl::Duration timeout) {
  const bool heard = peer.in_call && peer.queue.heard();
  std::string what = absl::StrFormat("%s %s for %s", Describe(peer),
                                     heard ? "has been inactive" : "has not joined the call",
                                     HumanDuration(timeout));
  if (peer.control != nullptr && peer.control->answered() && peer.control->peer_progress()) {
    absl::StrAppend(&what, ", and is itself waiting in ",
                    peer.control->peer_progress()->call.ToString());
  }
  return Observed(absl::StatusCode::kDeadlineExceeded,
                  InContext(context, absl::StrCat(what, "; if it is only slow, raise the timeout")),
                  peer.name);
}

Evidence Weigh(const CallContext& context, const Peer& peer) {
  if (!peer.ended()) return Evidence::kNone;
  const std::optional<CloseReason>& close_reason = peer.control->close_reason();
  if (!close_reason) return peer.confirmed() ? Evidence::kDied : Evidence::kVanished;
  const bool collective = context.call.collective();
  if (collective && close_reason->next_call > context.call.number) return Evidence::kNone;
  // A rank that has sent its last message may leave. If it has not, its link shows that.
  if (close_reason->code == absl::StatusCode::kOk)
    return collective ? Evidence::kLeft : Evidence::kNone;
  return close_reason->blamed == peer.name ? Evidence::kGaveUp : Evidence::kAccuses;
}

Failure Departure(const CallContext& context, const Peer& gone, std::span<Peer* const> peers) {
  const Peer* witness = &gone;
  for (const Peer* peer : peers) {
    if (Weigh(context, *peer) > Weigh(context, *witness)) witness = peer;
  }
  if (witness->control->damaged()) return Damaged(context, *witness);
  const std::optional<CloseReason>& close_reason = witness->control->close_reason();
  if (!close_reason || close_reason->code == absl::StatusCode::kOk) {
    const char* what = close_reason ? " closed its communicator without making this call"
                                    : " died, or its connection broke";
    return Observed(absl::StatusCode::kUnavailable,
                    InContext(context, absl::StrCat(Describe(*witness), what)), witness->name);
  }
  return Relayed(InContext(context, close_reason->cause), *close_reason);
}

}  // namespace muster
