#pragma once

#include "coordinator/core/store_service.h"
#include "rpc/grpc/stream_service.h"

namespace muster {

// Coordination.Session: each stream brings one CoordinationClient's calls to `store_service`.
StreamMethod SessionMethod(StoreService& store_service);

}  // namespace muster
