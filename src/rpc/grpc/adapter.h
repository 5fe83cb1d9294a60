#pragma once

#include <absl/time/time.h>

#include "net/address.h"

namespace muster {

// One gRPC service on the coordinator's port. Its constructor registers it, and its completion
// queues, with the grpc::ServerBuilder. The server then calls these once each, in this order, and
// destroys the adapter after the grpc::Server.
class Adapter {
 public:
  virtual ~Adapter() = default;

  // The server has been built.
  virtual void Start() = 0;

  // Not one of those: called for each new connection, before gRPC has its socket.
  virtual void OnConnection(int /*socket*/, const SocketAddress& /*peer*/) {}

  // The server takes no more connections, and is about to cancel every call. Returns once the
  // answers that are under way have been sent, or at `deadline` on MonotonicNow()'s clock.
  virtual void Drain(absl::Time deadline) = 0;

  // The server has shut down. Returns once no call is left and the adapter's threads have ended.
  virtual void Stop() = 0;
};

}  // namespace muster
