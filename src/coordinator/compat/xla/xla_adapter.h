#pragma once

#include <functional>
#include <memory>

#include "coordinator/core/store_service.h"
#include "net/address.h"
#include "rpc/grpc/service.h"

namespace muster {

// XLA's coordination service, for unmodified jaxlib clients. They cannot show a token, so `admits`
// is asked about the address of each call. `store_service` must outlive the adapter.
std::shared_ptr<RpcService> MakeXlaAdapter(StoreService& store_service,
                                           std::function<bool(const SocketAddress&)> admits);

}  // namespace muster
