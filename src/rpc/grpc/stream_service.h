#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "net/tls.h"
#include "rpc/grpc/adapter.h"

namespace grpc {
class ServerBuilder;
}

namespace muster {

// The server's end of one stream. Thread-safe; no call blocks, or calls the handler.
class ServerStream {
 public:
  virtual ~ServerStream() = default;
  virtual void Send(absl::Cord message) = 0;
  virtual void Close(const absl::Status& status) = 0;  // After what was sent.
  virtual void Cancel() = 0;                           // At once.
  virtual std::size_t unsent_bytes() const = 0;
  virtual std::optional<SocketAddress> peer() const = 0;
};

// What a method does with one stream, which outlives it. It is made, given messages and destroyed
// on the service's thread. Its destruction says that the stream has ended.
class StreamHandler {
 public:
  virtual ~StreamHandler() = default;

  // Returns whether to read on.
  virtual bool OnMessage(const std::string& message) = 0;

  // The server is shutting down. Returns whether it should wait for this stream to end. This one is
  // called on another thread.
  virtual bool Drain() { return false; }
};

struct StreamMethod {
  const char* name = nullptr;
  std::optional<std::string> token;  // In place of the service's.
  std::size_t max_message_bytes = 0;
  std::size_t max_unsent_messages = 1;  // A client that lets more pile up is cut off.
  // With a null handler, nothing is read and the stream is closed after what was sent.
  std::function<std::unique_ptr<StreamHandler>(ServerStream&)> open;
  // If set, it is called on the service's thread after each event, and at the time that it returns.
  std::function<absl::Time()> tick;
  bool needs_tls = true;  // If the service has it.
};

// For a method that reads one request and answers it, or fails.
using Responder = std::function<absl::StatusOr<std::string>(const std::string& request,
                                                            const SocketAddress& peer)>;
std::function<std::unique_ptr<StreamHandler>(ServerStream&)> AnswerOnce(Responder respond);

// Serves two-way streams of bytes, all on one thread. An empty token admits every client.
std::unique_ptr<Adapter> MakeStreamService(grpc::ServerBuilder& builder, const std::string& token,
                                           std::optional<ServerTls> tls,
                                           std::vector<StreamMethod> methods);

}  // namespace muster
