#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "net/tls.h"
#include "rpc/grpc/compression.h"

namespace grpc {
class ServerBuilder;
}

namespace muster {

// The server's end of one call, which is a stream of bytes each way or one request and its answer.
class ServerCall {
 public:
  virtual ~ServerCall() = default;

  virtual const SocketAddress& peer() const = 0;
  virtual std::string Metadata(const char* key) const = 0;  // Empty if the client sent none.
  virtual bool has_tls() const = 0;
  // PermissionDenied: the client does not speak TLS, or lacks the certificate that `tls` asks for.
  virtual absl::Status CheckTls(const ServerTls& tls) const = 0;

  // These are thread-safe. None blocks or calls the handler, and the first that ends a call counts.
  virtual void Send(absl::Cord message) = 0;
  virtual void Finish(absl::Cord last_message) = 0;
  virtual void Close(const absl::Status& status, const std::string& details) = 0;
  void Close(const absl::Status& status) { Close(status, ""); }  // After what was sent.
  virtual void Cancel() = 0;                                     // At once.
  virtual std::size_t unsent_bytes() const = 0;

  // The rest is for a unary call, on the service's thread.

  // A little before the client's own, on MonotonicNow()'s clock. Infinite if it gave none.
  virtual absl::Time deadline() const = 0;
  // `on_abandoned` is called if the call ends with no answer. It must not hold the call.
  virtual void OnAbandoned(std::function<void()> on_abandoned) = 0;
  // Has the call end at deadline() with the error that `explain` gives, which is otherwise mute.
  // That counts as abandoned.
  virtual void OnDeadline(std::function<absl::Status()> explain) = 0;
};

using ServerCallPtr = std::shared_ptr<ServerCall>;

// What a method does with one stream, which outlives it. Its destruction says that the stream has
// ended.
class StreamHandler {
 public:
  virtual ~StreamHandler() = default;

  // Returns whether to read on.
  virtual bool OnMessage(const std::string& message) = 0;

  // The server is shutting down. Returns whether it should wait for this stream to end.
  virtual bool Drain() { return false; }
};

// It has `open` for a stream or `handle` for a unary call. With neither, it only refuses.
struct RpcMethod {
  std::string path;  // Empty stands for every method that no service of the server has.
  // May refuse a call before any message of it is taken in. Null admits all.
  std::function<absl::Status(ServerCall&)> admit;
  // With a null handler, nothing is read and the stream is closed after what was sent.
  std::function<std::unique_ptr<StreamHandler>(ServerCall&)> open;
  // Answers now or later. An error ends the call.
  std::function<absl::Status(const ServerCallPtr&, absl::string_view request)> handle;

  std::size_t max_message_bytes = std::size_t{4} << 20U;  // gRPC's usual limit, and torchft's.
  std::size_t max_unsent_messages = 1;  // A client that lets more pile up is cut off.
  Screen screen = nullptr;
};

// Serves gRPC methods whose messages are bytes. It runs all their callbacks on one thread.
class RpcService {
 public:
  RpcService();
  RpcService(const RpcService&) = delete;
  RpcService& operator=(const RpcService&) = delete;
  virtual ~RpcService();  // After the grpc::Server's.

  // These two come before Register(). `tick` is called after each event, and at the time that it
  // returns.
  void AddMethod(RpcMethod method) { methods_.push_back(std::move(method)); }
  void AddTick(std::function<absl::Time()> tick) { ticks_.push_back(std::move(tick)); }

  // The server calls the next four once each, in this order.
  void Register(grpc::ServerBuilder& builder);
  virtual void Start();
  // The server takes no more connections, and is about to cancel every call. Returns once the
  // answers that are under way have been sent, or at `deadline` on MonotonicNow()'s clock.
  virtual void Drain(absl::Time deadline);
  // The server has shut down. Returns once no call is left and the thread has ended.
  virtual void Stop();

  // Called for each new connection, on another thread, before gRPC has its socket.
  virtual void OnConnection(int /*socket*/, const SocketAddress& /*peer*/) {}

  // From any thread after Register(), and never blocking. Drain() waits for `task`, and Stop()
  // drops it.
  void Post(std::function<void()> task);

 private:
  class Call;
  class Loop;

  std::vector<RpcMethod> methods_;
  std::vector<std::function<absl::Time()>> ticks_;
  std::unique_ptr<Loop> loop_;
};

}  // namespace muster
