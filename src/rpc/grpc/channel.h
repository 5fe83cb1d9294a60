#pragma once

#include <memory>
#include <optional>

#include <absl/time/time.h>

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

// Pauses between attempts, doubling from 5 ms to half a second.
class RetryPause {
 public:
  absl::Duration Next();
  void Reset() { pause_ = kFirst; }

 private:
  static constexpr absl::Duration kFirst = absl::Milliseconds(5);
  absl::Duration pause_ = kFirst;
};

}  // namespace muster
