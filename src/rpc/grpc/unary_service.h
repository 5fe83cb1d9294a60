#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/grpc/adapter.h"
#include "rpc/grpc/compression.h"

namespace grpc {
class ServerBuilder;
}

namespace muster {

// One call of a UnaryService, for that service's thread alone.
class UnaryCall {
 public:
  virtual ~UnaryCall() = default;

  virtual const SocketAddress& peer() const = 0;
  // A little before the client's own, on MonotonicNow()'s clock. Infinite if it gave none.
  virtual absl::Time deadline() const = 0;

  // The first answer counts, and only if the client is still waiting.
  virtual void Finish(const absl::Cord& reply) = 0;
  virtual void Fail(const absl::Status& error, const std::string& details) = 0;
  void Fail(const absl::Status& error) { Fail(error, ""); }

  // `on_abandoned` is called if the call ends with no answer. It must not hold the call.
  virtual void OnAbandoned(std::function<void()> on_abandoned) = 0;
  // Has the call end at deadline() with the error that `explain` gives, which is otherwise mute.
  // That counts as abandoned.
  virtual void OnDeadline(std::function<absl::Status()> explain) = 0;
};

using UnaryCallPtr = std::shared_ptr<UnaryCall>;

// Serves unary methods of bytes, and runs every callback on one thread.
class UnaryService : public Adapter {
 public:
  struct Method {
    std::string path;
    std::function<void(const UnaryCallPtr& call, absl::string_view request)> handle;
    std::size_t max_request_bytes = std::size_t{4} << 20U;  // gRPC's usual limit, and torchft's.
    Screen screen = nullptr;
  };

  struct Options {
    std::vector<Method> methods;
    // Before the request is taken in. If it returns false, it has failed the call.
    std::function<bool(UnaryCall&)> admit;
    // If set, it is called after each event, and at the time that it returns.
    std::function<absl::Time()> tick;
  };

  static std::unique_ptr<UnaryService> Create(grpc::ServerBuilder& builder, Options options);

  // From any thread, and never blocking. Drain() waits for it. Dropped after Stop().
  virtual void Post(std::function<void()> task) = 0;
};

}  // namespace muster
