#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "net/address.h"

// What both ends of the native gRPC protocol share.
namespace muster {

// The token's kTlsCallKey, or without TLS its kPlainCallKey, in hexadecimal.
inline constexpr const char* kCredentialKey = "muster-credential";
inline constexpr const char* kJobKey = "muster-job-bin";
// Every call names its client's release. One that is refused for it ends with FailedPrecondition,
// and the server's release as the details.
inline constexpr const char* kReleaseKey = "muster-release";

// Reads gRPC's "ipv4:1.2.3.4:5" or "ipv6:%5B::1%5D:5", without an IPv6 zone.
std::optional<SocketAddress> ParsePeer(absl::string_view uri);

// Call before using gRPC. Safe to repeat.
void PrepareGrpc();

// FailedPrecondition: this process was forked from one in which gRPC was running. It has gRPC's
// state without its threads, so any use would hang.
absl::Status CheckGrpcIsUsable();

}  // namespace muster
