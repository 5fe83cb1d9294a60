#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "muster/listener.h"
#include "net/address.h"
#include "worker/bootstrap/config.h"

namespace muster {

// How ranks reach each other, worked out from how this one reaches the coordinator.
//
// A rank that reaches it over loopback cannot tell which of its host's addresses the others can
// use. So it listens on all and advertises loopback, which stands for "the coordinator's host".
class PeerAddresses {
 public:
  // `coordinator` is the numeric address at which it answered.
  static absl::StatusOr<PeerAddresses> Create(const BootstrapConfig& settings,
                                              const HostPort& coordinator);

  // A listener for this rank, as the variables say or else by the rule above.
  absl::StatusOr<Listener> Listen() const;

  // What this rank dials for a peer's Listener::address().
  std::string ToDial(const std::string& advertised) const;

 private:
  Listener::Options listener_;    // An empty host means all interfaces.
  std::string coordinator_host_;  // Empty if that is this host.
};

}  // namespace muster
