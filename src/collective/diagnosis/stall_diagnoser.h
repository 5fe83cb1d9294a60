#pragma once

#include <optional>

#include <absl/functional/function_ref.h>
#include <absl/time/time.h>

#include "collective/diagnosis/failure.h"
#include "collective/transport/peer.h"
#include "collective/transport/peer_table.h"

namespace muster {

// Attends one wait in which nothing moves. It decides when waiting has become pointless, and asks
// the peers until it knows whose fault that is.
class Inquest {
 public:
  Inquest(PeerRoster& roster, const Scene& scene, absl::Duration timeout);

  // The failure, or else nothing until the roster hears more or it is next_review().
  std::optional<Failure> Review();
  absl::Time next_review() const { return next_review_; }

  // For a peer that has closed its link or its control channel.
  Failure OnDeparture(const Peer& gone);

 private:
  std::optional<Failure> ReviewDepartures(absl::Time now);
  void CompareCalls();
  Failure OnUnreachable(const absl::Status& error);
  Failure OnTimeout();
  std::optional<Failure> FindSilentPeer(absl::Duration timeout);
  const Peer& Laggard() const;

  // Hears the peers out until `enough`, for up to `patience`. Gives what has ended the call
  // meanwhile: a cancellation, or a peer's failure.
  std::optional<Failure> Listen(absl::Duration patience, absl::FunctionRef<bool()> enough);

  PeerRoster& roster_;
  const Scene& scene_;
  const absl::Duration timeout_;
  const absl::Time began_;
  absl::Time deadline_;
  absl::Time next_review_;
  bool compared_ = false;
  bool inquired_ = false;
};

}  // namespace muster
