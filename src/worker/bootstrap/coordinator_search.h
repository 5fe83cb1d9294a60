#pragma once

#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"

namespace muster {

struct ProbeResult {
  HostPort address;  // The candidate that answered.
  bool standalone = false;
};

// Tries all the candidates once, side by side, so that one which swallows packets delays nothing.
// The error says what happened at each.
absl::StatusOr<ProbeResult> LookForCoordinator(const std::vector<HostPort>& candidates,
                                               absl::Duration timeout);

// Whether the listener that answers at this loopback address takes other hosts' connections too.
bool ListensOnAllInterfaces(const HostPort& loopback);

}  // namespace muster
