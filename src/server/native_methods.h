#pragma once

#include <functional>
#include <vector>

#include "coordinator/coordinator.h"
#include "coordinator/hub.h"
#include "monitor/report.h"
#include "server/server.h"
#include "server/stream_service.h"

namespace muster {

// The methods of proto/muster/v1, and gRPC's health check. Without a hub, only those that need
// none.
std::vector<StreamMethod> NativeMethods(Coordinator& coordinator, Hub* hub,
                                        const Server::Options& options,
                                        const std::function<monitor::Report()>& report);

// Those that a coordinator has while another leads.
std::vector<StreamMethod> StandbyMethods();

}  // namespace muster
