#pragma once

#include <string>
#include <vector>

#include "net/address.h"

// Whether names and addresses mean the machine that this process runs on.
namespace muster {

// "localhost" or a loopback number: what leads to loopback on every machine. Asks no name service.
bool IsLoopbackHost(const std::string& host);

std::string OwnHostName();

// With or without a domain. Neither asks a name service.
bool IsSameHostName(const std::string& one, const std::string& other);
bool IsOwnHostName(const std::string& host);

std::vector<std::string> OwnAddresses();  // Those of its interfaces.

// Loopback, or the address of one of this machine's interfaces.
bool IsOwnAddress(const SocketAddress& address);

// By any of the tests above. An error if the name does not resolve.
absl::StatusOr<bool> IsOwnHost(const HostPort& address);
bool IsKnownToBeOwnHost(const HostPort& address);

}  // namespace muster
