#pragma once

#include <functional>
#include <memory>

#include "coordinator/core/store_service.h"
#include "net/address.h"
#include "rpc/grpc/adapter.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace muster {

// XLA's coordination service, for unmodified jaxlib clients. They cannot show a token, so `admits`
// is asked about the address of each call. `store_service` must outlive the adapter.
std::unique_ptr<Adapter> MakeXlaAdapter(grpc::ServerBuilder& builder, StoreService& store_service,
                                        std::function<bool(const SocketAddress&)> admits);

}  // namespace muster
