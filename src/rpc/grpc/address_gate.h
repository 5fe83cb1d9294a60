#pragma once

#include <functional>
#include <utility>

#include <absl/status/status.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "net/address.h"

namespace muster {

// Who may use a protocol that cannot carry a token. Not thread-safe.
class AddressGate {
 public:
  // A null `admits` lets all in.
  AddressGate(const char* client, std::function<bool(const SocketAddress&)> admits)
      : client_(client), admits_(std::move(admits)) {}

  absl::Status Check(const SocketAddress& peer) {
    if (!admits_ || admits_(peer)) return absl::OkStatus();
    const std::string text = absl::StrFormat(
        "refused %s at %s, as such a client cannot prove a token; start the coordinator with "
        "--allow and a range that holds this address",
        client_, peer.host_port().host);
    // Once, so that a scanner cannot fill the log.
    (std::exchange(warned_, true) ? LogDebug : LogWarning)(text);
    return absl::PermissionDeniedError(text);
  }

 private:
  const char* client_;
  std::function<bool(const SocketAddress&)> admits_;
  bool warned_ = false;
};

}  // namespace muster
