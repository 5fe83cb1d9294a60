#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "net/token.h"
#include "rpc/grpc/channel.h"

namespace muster {

// The coordinator has turned this client away for its token, certificate, address or release.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsFailedPrecondition(status);
}

// The connection has failed, and another may do better. A reset may show as any of these.
inline bool IsOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsUnknown(status);
}

// One attempt at a two-way gRPC stream of bytes, on a connection of its own and never by a proxy.
// It speaks TLS as the MUSTER_TLS_ variables say, or else by its token, unless the coordinator is
// the user's own on this host. It has no thread: it makes progress while someone is in Next().
class ClientStream {
 public:
  enum class Event : std::uint8_t { kNone, kOpened, kMessage, kEnded };

  struct Options {
    const char* method = nullptr;
    Credential credential;     // With no token for the methods that are open to all.
    bool compression = false;  // Of the large messages that it sends.
    absl::Duration handshake_timeout = kLongestHandshake;  // With TLS.
  };

  ClientStream(const SocketAddress& address, const Options& options);
  ClientStream(const ClientStream&) = delete;
  ClientStream& operator=(const ClientStream&) = delete;
  ~ClientStream();  // Cancels.

  // These are for one thread at a time.
  Event Next(absl::Time deadline);  // kNone at the deadline; kEnded again and again.
  std::string TakeMessage();        // After kMessage.
  absl::Status status() const;      // After kEnded: why. Never OK.
  bool refused() const;             // After kEnded: whether nothing listens on the port.

  // These are thread-safe.
  void Send(absl::Cord message);  // Dropped unless the stream is open.
  void CloseGently();             // Once all that was sent has gone.
  void Cancel();
  std::size_t unsent_bytes() const;
  const SocketAddress& address() const { return address_; }

 private:
  class Impl;

  const SocketAddress address_;
  const Options options_;
  int handshakes_ = 1;
  mutable std::mutex mutex_;  // For the rest, which only Next() may read without it.
  bool cancelled_ = false;
  bool asks_why_ = false;  // Every handshake has failed, and `impl_` is plain and has no token.
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
