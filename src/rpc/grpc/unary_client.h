#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/grpc/channel.h"

namespace muster {

// Unary gRPC calls of bytes, over one connection that the next call makes again if it is lost.
// Waits honour an InterruptScope. Thread-safe.
class UnaryClient {
 public:
  // Asked every few milliseconds of a wait. False ends that with Cancelled.
  using Wanted = std::function<bool()>;

  explicit UnaryClient(HostPort address, std::optional<ClientTls> tls = std::nullopt)
      : address_(std::move(address)), tls_(std::move(tls)) {}

  const HostPort& address() const { return address_; }

  // Tries until `timeout` has passed, and at least once. Unavailable: the message says why not.
  absl::Status Connect(absl::Duration timeout);
  void Disconnect();  // Calls under way keep the connection until they end.

  absl::StatusOr<std::string> Call(const char* method, std::string request, absl::Duration timeout,
                                   const Wanted& wanted = {});

 private:
  std::shared_ptr<grpc::Channel> ReadyChannel();
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(absl::Time deadline, const Wanted& wanted);

  const HostPort address_;
  const std::optional<ClientTls> tls_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace muster
