#include "coordinator/server/xla_runtime_method.h"

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include <absl/status/statusor.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "coordinator/compat/xla/xla_adapter.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/port.h"
#include "muster/v1/coordination.pb.h"
#include "net/socket.h"
#include "rpc/codec/methods.h"

namespace muster {
namespace {

absl::StatusOr<StoreService::Options> StoreOptionsOf(const v1::XlaRuntimeRequest& request) {
  if (request.ranks() < 1 || request.ranks() > kMaxRanks ||
      request.heartbeat_timeout_micros() <= 0 || request.registration_timeout_micros() <= 0 ||
      request.shutdown_timeout_micros() <= 0) {
    return absl::InvalidArgumentError("the number of ranks or a timeout is out of range");
  }
  return StoreService::Options{
      .store = {.ranks = request.ranks(),
                .registration_timeout = absl::Microseconds(request.registration_timeout_micros()),
                .shutdown_timeout = absl::Microseconds(request.shutdown_timeout_micros())},
      .xla_heartbeat_timeout = absl::Microseconds(request.heartbeat_timeout_micros()),
      .on_trouble = [](const std::string& line) { LogWarning("JAX's runtime: " + line); }};
}

class Runtime {
 public:
  static absl::StatusOr<std::unique_ptr<Runtime>> Start(const std::string& host,
                                                        const v1::XlaRuntimeRequest& request) {
    auto runtime = std::make_unique<Runtime>();
    runtime->round_ = request.round();
    MUSTER_ASSIGN_OR_RETURN(const StoreService::Options options, StoreOptionsOf(request));
    MUSTER_ASSIGN_OR_RETURN(runtime->store_service_, StoreService::Start(options));
    MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ListenTcp({.host = host}));
    MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
    runtime->number_ = bound.host_port().port;

    const auto adapter =
        MakeXlaAdapter(*runtime->store_service_, std::bind_front(&Runtime::Admits, runtime.get()));
    const Port::Options port = {.audience = Port::Audience::kAll,
                                .max_message_bytes = store::kMaxBatchBytes,
                                .allowed_silence = options.xla_heartbeat_timeout};
    MUSTER_ASSIGN_OR_RETURN(runtime->port_, Port::Open(std::move(listener), port, {{adapter}}));
    return runtime;
  }

  std::uint64_t round() const { return round_; }
  std::uint16_t number() const { return number_; }

  void Admit(const SocketAddress& peer) {
    const std::lock_guard lock(mutex_);
    hosts_.insert(peer.host_port().host);
  }

 private:
  bool Admits(const SocketAddress& peer) {
    const std::lock_guard lock(mutex_);
    return hosts_.contains(peer.host_port().host);
  }

  std::uint64_t round_ = 0;
  std::uint16_t number_ = 0;
  std::mutex mutex_;
  std::set<std::string> hosts_;
  std::unique_ptr<StoreService> store_service_;
  std::unique_ptr<Port> port_;  // Last, so that it stops first.
};

}  // namespace

StreamMethod XlaRuntimeMethod(std::string host) {
  const auto respond =
      [host = std::move(host), current = std::make_shared<std::unique_ptr<Runtime>>()](
          const SocketAddress& peer, const std::string& bytes) -> absl::StatusOr<std::string> {
    v1::XlaRuntimeRequest request;
    if (!request.ParseFromString(bytes)) return absl::InvalidArgumentError("it is malformed");
    std::unique_ptr<Runtime>& runtime = *current;
    if (!runtime || runtime->round() != request.round()) {
      MUSTER_ASSIGN_OR_RETURN(runtime, Runtime::Start(host, request));
    }
    runtime->Admit(peer);
    v1::XlaRuntime answer;
    answer.set_port(runtime->number());
    return answer.SerializeAsString();
  };
  return {.name = kXlaRuntimeMethod, .open = AnswerOnce(respond), .max_message_bytes = 1024};
}

}  // namespace muster
