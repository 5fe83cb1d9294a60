#pragma once

#include "coordinator/core/store_service.h"
#include "rpc/grpc/service.h"

namespace muster {

// Coordination.Session: each stream brings one CoordinationClient's calls to `store_service`.
// `service` is the one that will have the method, and gets a tick for the sessions' expiry.
RpcMethod SessionMethod(StoreService& store_service, RpcService& service);

}  // namespace muster
