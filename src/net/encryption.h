#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "net/address.h"

namespace muster {

// Which traffic is encrypted. The numbers travel in a link's hello.
enum class Encryption : std::uint8_t {
  kBetweenHosts = 0,
  kOff = 1,  // Both ends must say so.
  kAlways = 2,
};

// MUSTER_ENCRYPTION. FindToken() reports a bad value, which counts as the default afterwards.
absl::StatusOr<Encryption> ReadEncryption();
inline Encryption EncryptionOfProcess() {
  return ReadEncryption().value_or(Encryption::kBetweenHosts);
}

// Whether a server takes a key from `peer` without TLS.
bool MayBePlain(const SocketAddress& peer);

}  // namespace muster
