#pragma once

#include <functional>
#include <memory>

#include <absl/status/status.h>

#include "rpc/grpc/adapter.h"

namespace grpc {
class ServerBuilder;
}

namespace muster {

// Fails each call of a method that no other service has, without reading it.
std::unique_ptr<Adapter> MakeRefusalService(grpc::ServerBuilder& builder,
                                            std::function<absl::Status(const SocketAddress&)> why);

}  // namespace muster
