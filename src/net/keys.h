#pragma once

#include <string>

#include <absl/strings/string_view.h>

// The token itself never leaves a host. Each of its uses has a key of its own, which is the
// HMAC-SHA256 of one of these labels, and so tells nothing of the token or of another key.
namespace muster {

inline constexpr const char* kLinkKey = "muster link key";
inline constexpr const char* kLinkKeyName = "muster link key name";
inline constexpr const char* kAuthorityKey = "muster certificate authority";
inline constexpr const char* kTlsCallKey = "muster calls with tls";
inline constexpr const char* kPlainCallKey = "muster calls without tls";
inline constexpr const char* kPageKey = "muster pages";

// 32 bytes, and the same in hexadecimal.
std::string DeriveKey(absl::string_view token, absl::string_view label);
std::string DeriveHexKey(absl::string_view token, absl::string_view label);

// In constant time.
bool KeysMatch(absl::string_view shown, absl::string_view expected);

// Ends the process unless `ok`. For calls of OpenSSL that fail only if it is broken or out of
// memory, after which nothing would be safe.
void RequireOpenSsl(bool ok, const char* what);

}  // namespace muster
