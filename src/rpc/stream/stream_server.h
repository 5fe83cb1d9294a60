#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "net/address.h"
#include "net/tls.h"

namespace muster {

// The server's end of a ClientStream.
class ServerStream {
 public:
  virtual ~ServerStream() = default;

  virtual const SocketAddress& peer() const = 0;

  // These are thread-safe. None blocks or calls the handler, and the first that ends it counts.
  virtual void Send(absl::Cord message) = 0;
  virtual void Close(const absl::Status& status) = 0;  // After what was sent.
  virtual void Cancel() = 0;                           // At once.
  virtual std::size_t unsent_bytes() const = 0;
};

// What a method does with one stream, which outlives it. Its destruction says that the stream has
// ended.
class StreamHandler {
 public:
  virtual ~StreamHandler() = default;

  // These two return whether to read on.
  virtual bool OnMessage(std::string message) = 0;
  // More has come of a message of `size` bytes.
  virtual bool OnPartial(absl::string_view /*start*/, std::size_t /*size*/) { return true; }

  // The server is shutting down. Returns whether it should wait for this stream to end.
  virtual bool Drain() { return false; }
};

// What a client has shown of itself.
struct StreamRequest {
  const SocketAddress& peer;
  std::string key;  // This and the next are as in Opening.
  std::string job;
  bool tls = false;
  std::string certificates;  // In PEM, and not checked.
};

struct StreamMethod {
  std::string name;  // Empty stands for every method that the service lacks.
  // May refuse a stream before any message of it is taken in. Null admits all.
  std::function<absl::Status(const StreamRequest&)> admit;
  // With a null handler, nothing is read and the stream is closed after what was sent.
  std::function<std::unique_ptr<StreamHandler>(ServerStream&)> open;

  std::size_t max_message_bytes = 0;
  std::size_t max_unsent_messages = 1;  // A client that lets more pile up is cut off.
};

// The `open` of a method that answers one request.
using Respond =
    std::function<absl::StatusOr<std::string>(const SocketAddress& peer, const std::string&)>;
decltype(StreamMethod::open) AnswerOnce(Respond respond);

struct StreamService {
  std::vector<StreamMethod> methods;
  // Each is called after every round of events, and at the time that it returns.
  std::vector<std::function<absl::Time()>> ticks;
  absl::Duration time_to_open = absl::Minutes(1);  // For a handshake and the first frame.
};

// Serves the streams of Muster's own clients, and refuses those of other releases. One thread of
// its own reads and writes them all, and runs every callback. Thread-safe.
class StreamServer {
 public:
  static absl::StatusOr<std::unique_ptr<StreamServer>> Start(StreamService service,
                                                             std::optional<ServerTls> tls);
  virtual ~StreamServer() = default;  // Closes every connection.

  // Takes over a connection of which nothing has been read.
  virtual void Serve(UniqueFd socket, const SocketAddress& peer, bool tls) = 0;

  // Tells the handlers. Returns once the streams that they wait for, and those that are closing,
  // have ended, or at `deadline` on MonotonicNow()'s clock.
  virtual void Drain(absl::Time deadline) = 0;
};

}  // namespace muster
