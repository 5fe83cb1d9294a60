#pragma once

#include <functional>
#include <memory>

#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/coordinator_server.h"
#include "protocol/status/report.h"
#include "rpc/grpc/service.h"

namespace muster {

// The methods of proto/muster/v1, and gRPC's health check.
std::shared_ptr<RpcService> NativeService(QuorumService& quorum_service,
                                          StoreService& store_service, const ServerOptions& options,
                                          const std::function<status::Report()>& report);

// Those that a coordinator has while another leads. It refuses all others.
std::shared_ptr<RpcService> StandbyService(const ServerOptions& options);

}  // namespace muster
