#pragma once

#include <functional>
#include <memory>

#include "rpc/grpc/service.h"

namespace muster {

// Answers gRPC's health check, for anyone. It also tells the releases of Muster that call a
// coordinator by gRPC why they cannot.
std::shared_ptr<RpcService> HealthService(std::function<bool()> serving);

}  // namespace muster
