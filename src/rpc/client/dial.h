#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/stream/client_stream.h"

namespace muster {

struct Dialed {
  // A refusal or Unimplemented if some address said so. Otherwise Unavailable.
  absl::Status status;
  bool refused = false;  // Nothing listens at any of the addresses.
  std::unique_ptr<ClientStream> stream;
  std::string first_message;
};

// The addresses of all those names that have any. Unavailable: none has.
absl::StatusOr<std::vector<SocketAddress>> ResolveAll(const std::vector<HostPort>& names);

// Dials all the addresses at once, and keeps the first stream on which the server speaks. It gives
// up when all have failed, after `timeout`, or soon after `wanted` turns false.
Dialed DialFirst(const std::vector<SocketAddress>& addresses, const ClientStream::Options& options,
                 absl::Duration timeout, const std::function<bool()>& wanted);

}  // namespace muster
