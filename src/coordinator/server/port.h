#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "coordinator/http/http.h"
#include "net/address.h"
#include "net/allow_list.h"
#include "net/local_jobs.h"
#include "net/tls.h"
#include "rpc/grpc/service.h"
#include "rpc/stream/stream_server.h"

namespace muster {

// gRPC services, and perhaps HTTP and Muster's own streams, on one listening socket. Each server is
// handed its connections: that never shares the port, and keeps strangers from them altogether.
// Destroying it delivers the answers that are under way, and then closes every connection.
class Port {
 public:
  // Who may connect.
  enum class Audience : std::uint8_t { kAll, kLoopbackAndAllowed, kAllowed };

  struct Options {
    Audience audience = Audience::kLoopbackAndAllowed;
    std::shared_ptr<AllowList> allow;  // May be null. It is told of each connection.
    int max_message_bytes = 0;         // Of gRPC.
    // A closed connection counts as a death, so a node that is cut off keeps it for this long.
    absl::Duration allowed_silence;
    absl::Duration longest_idle = absl::InfiniteDuration();  // Of gRPC.
    std::optional<ServerTls> tls;  // Offered beside plain connections. Services say what they need.
    std::optional<LocalJob> listing;  // What the user's commands on this host find.
  };

  static constexpr int kMostCallsOfOneConnection = 16'384;

  struct Services {
    std::vector<std::shared_ptr<RpcService>> rpc;
    HttpHandler http;  // May be null, and may use the others.
    std::optional<StreamService> streams;
  };

  // They refuse every call and stream with what `why` gives.
  static Services Refusing(const std::function<absl::Status(const SocketAddress& peer)>& why,
                           HttpHandler http);

  static absl::StatusOr<std::unique_ptr<Port>> Open(UniqueFd listener, Options options,
                                                    Services services);
  virtual ~Port() = default;
};

}  // namespace muster
