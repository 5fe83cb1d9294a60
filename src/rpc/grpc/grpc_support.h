#pragma once

#include <optional>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "net/address.h"

// What gRPC's clients and servers share.
namespace muster {

// Reads gRPC's "ipv4:1.2.3.4:5" or "ipv6:%5B::1%5D:5", without an IPv6 zone.
std::optional<SocketAddress> ParsePeer(absl::string_view uri);

// Call before using gRPC. Safe to repeat.
void PrepareGrpc();

// FailedPrecondition: this process was forked from one in which gRPC was running. It has gRPC's
// state without its threads, so any use would hang.
absl::Status CheckGrpcIsUsable();

}  // namespace muster
