#pragma once

#include "coordinator/core/store_service.h"
#include "rpc/stream/stream_server.h"

namespace muster {

// Coordination.Session: each stream brings one CoordinationClient's calls to `store_service`.
// `service` is the one that will have the method, and gets a tick for the sessions' expiry.
StreamMethod SessionMethod(StoreService& store_service, StreamService& service);

}  // namespace muster
