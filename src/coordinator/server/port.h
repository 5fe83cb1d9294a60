#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "coordinator/http/http.h"
#include "net/address.h"
#include "net/tls.h"
#include "rpc/grpc/service.h"

namespace muster {

// gRPC services, and perhaps HTTP, on one listening socket. The socket is ours, and gRPC is handed
// each connection: that never shares the port, and keeps strangers from the services altogether.
// Destroying it delivers the answers that are under way, and then closes every connection.
class Port {
 public:
  struct Options {
    bool open_to_all = false;
    std::vector<Cidr> allow;  // Otherwise: who may connect, beside loopback.
    int max_message_bytes = 0;
    // A closed connection counts as a death, so a node that is cut off keeps it for this long.
    absl::Duration allowed_silence;
    absl::Duration longest_idle = absl::InfiniteDuration();
    std::optional<ServerTls> tls;  // Offered beside plain connections. Services say what they need.
  };

  static constexpr int kMostCallsOfOneConnection = 16'384;

  struct Services {
    std::vector<std::shared_ptr<RpcService>> rpc;
    HttpHandler http;  // May be null, and may use the others.
  };

  static absl::StatusOr<std::unique_ptr<Port>> Open(UniqueFd listener, Options options,
                                                    Services services);
  virtual ~Port() = default;
};

bool InRanges(const std::vector<Cidr>& ranges, const SocketAddress& address);

// InvalidArgument: the message names the option `allow`.
absl::StatusOr<std::vector<Cidr>> ParseRanges(const std::vector<std::string>& texts);

}  // namespace muster
