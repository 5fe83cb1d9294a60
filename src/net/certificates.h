#pragma once

#include <string>

#include <absl/strings/string_view.h>

#include "net/tls.h"

// Browsers and curl know no pre-shared keys. So the token gives the private key of an
// authority: a coordinator signs its own certificate with that, and its clients trust no other.
namespace muster {

// A name that every such certificate is for.
inline constexpr const char* kCoordinatorName = "muster";

// The authority's certificate. Its bytes differ from call to call, but any one serves.
std::string AuthorityOf(absl::string_view token);

// A new key, and a certificate for it that also has `name`, and this host's names and addresses.
TlsIdentity IdentityOf(absl::string_view token, const std::string& name = "");

}  // namespace muster
