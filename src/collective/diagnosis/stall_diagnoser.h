#pragma once

#include <optional>

#include <absl/functional/function_ref.h>
#include <absl/time/time.h>

#include "collective/diagnosis/failure.h"
#include "collective/transport/peer.h"
#include "collective/transport/peer_table.h"

namespace muster {

// Watches one wait in which nothing moves. It decides when waiting has become pointless, and asks
// the peers until it knows whose fault that is.
class StallDiagnoser {
 public:
  StallDiagnoser(PeerTable& peer_table, const CallContext& context, absl::Duration timeout);

  // The failure, or else nothing until the peer table hears more or it is next_review().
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

  // Listens to the peers until `enough`, for up to `limit`. Gives what has ended the call
  // meanwhile: a cancellation, or a peer's failure.
  std::optional<Failure> Listen(absl::Duration limit, absl::FunctionRef<bool()> enough);

  PeerTable& peer_table_;
  const CallContext& context_;
  const absl::Duration timeout_;
  const absl::Time began_;
  absl::Time deadline_;
  absl::Time next_review_;
  bool compared_ = false;
  bool blame_requested_ = false;
};

}  // namespace muster
