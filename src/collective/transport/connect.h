#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "collective/settings.h"
#include "collective/transport/peer.h"
#include "muster/listener.h"

namespace muster {

// Links this rank with its neighbours. The channels are in the order of their positions.
absl::StatusOr<std::vector<Channels>> ConnectLinks(Listener* listener, const Settings& settings);

}  // namespace muster
