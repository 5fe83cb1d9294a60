#pragma once

#include <memory>
#include <optional>

#include "net/address.h"
#include "net/tls.h"

namespace grpc {
class Channel;
}

namespace muster {

// Of each stream, at both ends. To size a window by itself, gRPC would answer each heartbeat with a
// ping too. A fixed one also bounds how far it reads ahead.
inline constexpr int kFixedWindowBytes = 4 << 20;

// A connection of its own, never by a proxy. Make a new one for each attempt, so that gRPC's
// backoff delays none.
std::shared_ptr<grpc::Channel> ChannelTo(const SocketAddress& address,
                                         const std::optional<ClientTls>& tls = std::nullopt);

}  // namespace muster
