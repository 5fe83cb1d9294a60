#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "collective/transport/control_channel.h"
#include "collective/transport/frame.h"
#include "collective/transport/peer.h"

// What each way of failing is called, and whom it blames. Nothing here waits.
namespace muster {

// What the caller is told, and what the peers are.
struct Failure {
  absl::Status error;
  CloseReason for_peers;  // Its `next_call` is filled in when it is sent.
};

// Where this rank is.
struct CallContext {
  int name = 0;
  Call call;                      // Of a SendReceive(), the receive.
  Call send;                      // The last that was begun.
  std::uint64_t collectives = 0;  // How many were begun.

  PeerProgress Toward(const Peer& peer) const;
};

// An abort, a cancellation or a wrong argument. The caller gets `reason` as it is. Peers blame this
// rank, unless the reason blames another.
Failure LocalFailure(int name, const absl::Status& reason);

// Passes on what another rank's close reason says. The caller gets `message`.
Failure Relayed(const std::string& message, const CloseReason& close_reason);

// A link could not be opened.
Failure Unreachable(const CallContext& context, const absl::Status& error);

// The queue's last frame was not the one that was due.
Failure WrongFrame(const CallContext& context, const Peer& peer);

// If the peer's progress shows that neither its call nor this rank's can ever end.
std::optional<Failure> Deadlock(const CallContext& context, const Peer& peer);

Failure BrokenProtocol(const CallContext& context, const Peer& peer, absl::string_view what);
Failure Damaged(const CallContext& context, const Peer& peer);
Failure Stalled(const CallContext& context, const Peer& peer, absl::Duration timeout);

// How well a peer's departure explains why the current call cannot end, from least to best.
enum class Evidence : std::uint8_t { kNone, kVanished, kLeft, kGaveUp, kAccuses, kDied };
Evidence Weigh(const CallContext& context, const Peer& peer);

// `gone` has left or closed its link. That may be only a consequence, so this names whichever of
// `peers` best explains it.
Failure Departure(const CallContext& context, const Peer& gone, std::span<Peer* const> peers);

}  // namespace muster
