#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "collective/settings.h"
#include "collective/transport/peer.h"
#include "muster/listener.h"

namespace muster {

struct FirstLinks {
  int revision = kCollectiveRevision;   // The lowest of any rank.
  std::vector<Connection> connections;  // By position.
};

// Links this rank with its neighbours, or with all ranks if any is of revision 0. Tests pass a
// lower `revision`.
absl::StatusOr<FirstLinks> ConnectLinks(Listener* listener, const Settings& settings,
                                        int revision = kCollectiveRevision);

}  // namespace muster
