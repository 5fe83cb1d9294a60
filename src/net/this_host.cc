#include "net/this_host.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <memory>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/string_view.h>

#include "base/status.h"

namespace muster {
namespace {

absl::string_view WithoutDomain(absl::string_view name) { return name.substr(0, name.find('.')); }

}  // namespace

bool IsLoopbackHost(const std::string& host) {
  if (absl::EqualsIgnoreCase(host, "localhost")) return true;
  in6_addr number = {};
  if (inet_pton(AF_INET, host.c_str(), &number) != 1 &&
      inet_pton(AF_INET6, host.c_str(), &number) != 1) {
    return false;
  }
  const auto addresses = Resolve({.host = host});
  return addresses.ok() && addresses->front().is_loopback();
}

std::string OwnHostName() {
  std::array<char, HOST_NAME_MAX + 1> buffer = {};
  return gethostname(buffer.data(), buffer.size() - 1) == 0 ? buffer.data() : "localhost";
}

bool IsSameHostName(const std::string& one, const std::string& other) {
  return absl::EqualsIgnoreCase(one, other) || absl::EqualsIgnoreCase(WithoutDomain(one), other) ||
         absl::EqualsIgnoreCase(one, WithoutDomain(other));
}

bool IsOwnHostName(const std::string& host) { return IsSameHostName(host, OwnHostName()); }

std::vector<std::string> OwnAddresses() {
  std::vector<std::string> numbers;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return numbers;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    numbers.push_back(SocketAddress(entry->ifa_addr, size).host_port().host);
  }
  return numbers;
}

bool IsOwnAddress(const SocketAddress& address) {
  return address.is_loopback() || address.is_unspecified() ||
         std::ranges::count(OwnAddresses(), address.host_port().host) != 0;
}

absl::StatusOr<bool> IsOwnHost(const HostPort& address) {
  if (IsLoopbackHost(address.host) || IsOwnHostName(address.host)) return true;
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> numbers, Resolve(address));
  return std::ranges::any_of(numbers, IsOwnAddress);
}

bool IsKnownToBeOwnHost(const HostPort& address) { return IsOwnHost(address).value_or(false); }

}  // namespace muster
