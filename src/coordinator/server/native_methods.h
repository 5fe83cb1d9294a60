#pragma once

#include <functional>
#include <vector>

#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/server.h"
#include "protocol/status/report.h"
#include "rpc/grpc/stream_service.h"

namespace muster {

// The methods of proto/muster/v1, and gRPC's health check. Without a hub, only those that need
// none.
std::vector<StreamMethod> NativeMethods(Coordinator& coordinator, Hub* hub,
                                        const Server::Options& options,
                                        const std::function<monitor::Report()>& report);

// Those that a coordinator has while another leads.
std::vector<StreamMethod> StandbyMethods();

}  // namespace muster
