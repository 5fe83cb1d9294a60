#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "net/token.h"

namespace muster {

// The first rank to ask with a round decides the rest.
struct XlaRuntimeOptions {
  std::uint64_t round = 0;
  int ranks = 0;
  absl::Duration heartbeat_timeout;
  absl::Duration registration_timeout;  // Also how long this request may take.
  absl::Duration shutdown_timeout;
};

// Has the coordinator admit this node's XLA clients, and gives the address that they must dial.
// Interruptible.
absl::StatusOr<HostPort> OpenXlaRuntime(const SocketAddress& coordinator,
                                        const Credential& credential,
                                        const XlaRuntimeOptions& terms);

}  // namespace muster
