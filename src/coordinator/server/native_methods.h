#pragma once

#include <functional>

#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/coordinator_server.h"
#include "protocol/status/report.h"
#include "rpc/stream/stream_server.h"

namespace muster {

// The methods of proto/muster/v1.
StreamService NativeService(QuorumService& quorum_service, StoreService& store_service,
                            const ServerOptions& options,
                            const std::function<status::Report()>& report);

// Those that a coordinator has while another leads.
void AddStandbyMethods(const ServerOptions& options, StreamService& service);

}  // namespace muster
