#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "base/spin_wait.h"
#include "base/wait.h"
#include "net/address.h"
#include "net/connection.h"
#include "net/tls.h"
#include "net/token.h"
#include "rpc/stream/fork_check.h"
#include "rpc/stream/frames.h"

namespace muster {

inline constexpr absl::Duration kLongestHandshake = absl::Seconds(20);

// The pauses between attempts to reach a server.
inline Backoff DialBackoff() { return {absl::Milliseconds(5), absl::Milliseconds(500)}; }

// The coordinator has turned this client away for its token, certificate, address or release.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsFailedPrecondition(status);
}

// The connection has failed, and another may do better. A reset may show as any of these.
inline bool IsOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsUnknown(status);
}

// One attempt at a two-way stream of messages with a coordinator, on a connection of its own.
// It speaks TLS as the MUSTER_TLS_ variables say, or else by its token, unless the coordinator is
// the user's own on this host. It has no thread: it makes progress while someone is in Next().
class ClientStream {
 public:
  // kPartial: some more of a message has come.
  enum class Event : std::uint8_t { kNone, kOpened, kPartial, kMessage, kEnded };

  struct Options {
    const char* method = nullptr;
    Credential credential;     // With no token for the methods that are open to all.
    bool compression = false;  // Of the large messages that it sends to another host.
    absl::Duration handshake_timeout = kLongestHandshake;  // With TLS.
  };

  ClientStream(SocketAddress address, Options options);

  // These are for one thread at a time.
  // kNone at the deadline; kEnded again and again. With `spin`, it looks for a while before it
  // sleeps, as being woken takes about as long as a round trip within a host.
  Event Next(absl::Time deadline, SpinWait* spin = nullptr);
  std::string TakeMessage() { return std::move(message_); }  // After kMessage.
  const absl::Status& status() const { return status_; }     // After kEnded: why. Never OK.
  bool refused() const { return refused_; }  // After kEnded: whether nothing listens on the port.

  // For one more thread: waits until Next() may have work, which another is free to do meanwhile.
  // It needs a Wake() if that other leaves before Next() has given kNone.
  void AwaitWork(absl::Time deadline);

  // These are thread-safe, and never block.
  void Wake();
  void Send(absl::Cord message);  // Dropped unless the stream is open.
  void CloseGently();             // Once all that was sent has gone.
  void Cancel();
  const SocketAddress& address() const { return address_; }

 private:
  enum class Stage : std::uint8_t { kConnecting, kHandshaking, kOpen, kEnded };

  // Each of these gives kNone if it has to wait.
  Event Connect();
  Event Handshake();
  Event Distrust(const absl::Status& why);
  Event Open();
  Event Receive();
  Event End(absl::Status why);

  void Dial();
  bool Await(absl::Time deadline);
  void Flush();  // Needs the lock.

  const CoordinatorUse use_;
  const SocketAddress address_;
  const Options options_;
  const bool compresses_;
  const UniqueFd wake_;

  // For the thread in Next().
  std::optional<ClientTls> tls_;
  Stage stage_ = Stage::kConnecting;
  absl::Time open_by_;
  int handshakes_ = 0;
  bool asks_why_ = false;  // TLS has failed, and this connection is plain and has no key.
  FrameReader reader_;
  std::string message_;
  absl::Status status_;
  bool refused_ = false;

  std::mutex mutex_;
  Connection connection_;  // Other threads touch it only while `open_`.
  FrameWriter writer_;
  bool open_ = false;
  bool closing_ = false;
  std::atomic<bool> has_unsent_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace muster
