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
#include "rpc/grpc/compression.h"

namespace grpc {
class ServerBuilder;
}

namespace muster {

// The server's end of one unary call.
class ServerCall {
 public:
  virtual ~ServerCall() = default;

  virtual const SocketAddress& peer() const = 0;

  // These are thread-safe. None blocks or calls the handler, and the first counts.
  virtual void Finish(absl::Cord answer) = 0;
  virtual void Close(const absl::Status& error, const std::string& details) = 0;
  void Close(const absl::Status& error) { Close(error, ""); }

  // The rest is for the service's thread.

  // A little before the client's own, on MonotonicNow()'s clock. Infinite if it gave none.
  virtual absl::Time deadline() const = 0;
  // `on_abandoned` is called if the call ends with no answer. It must not hold the call.
  virtual void OnAbandoned(std::function<void()> on_abandoned) = 0;
  // Has the call end at deadline() with the error that `explain` gives, which is otherwise mute.
  // That counts as abandoned.
  virtual void OnDeadline(std::function<absl::Status()> explain) = 0;
};

using ServerCallPtr = std::shared_ptr<ServerCall>;

struct RpcMethod {
  std::string path;  // Empty stands for every method that no service of the server has.
  // May end a call before its request is taken in. Null admits all.
  std::function<absl::Status(ServerCall&)> admit;
  // Answers now or later. An error ends the call. Null if `admit` ends them all.
  std::function<absl::Status(const ServerCallPtr&, absl::string_view request)> handle;

  std::size_t max_message_bytes = std::size_t{4} << 20U;  // gRPC's usual limit, and torchft's.
  Screen screen = nullptr;
};

// Serves unary gRPC methods whose messages are bytes. It runs all their callbacks on one thread.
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
