#include "net/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

// Both families in one form: IPv4 is mapped into IPv6.
using IpBytes = std::array<std::uint8_t, 16>;
constexpr std::size_t kIpv4Offset = 12;
constexpr IpBytes kMappedPrefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

IpBytes IpOf(const sockaddr* address) {
  IpBytes ip = kMappedPrefix;
  if (address->sa_family == AF_INET) {
    std::memcpy(&ip[kIpv4Offset], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  } else {
    std::memcpy(ip.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, ip.size());
  }
  return ip;
}

bool IsIpv4(const IpBytes& ip) {
  return std::equal(ip.begin(), ip.begin() + kIpv4Offset, kMappedPrefix.begin());
}

std::optional<int> ParseUpTo(absl::string_view digits, int most) {
  int value = 0;
  if (!std::ranges::all_of(digits, absl::ascii_isdigit) || !absl::SimpleAtoi(digits, &value) ||
      value > most) {
    return std::nullopt;
  }
  return value;
}

bool IsHostCharacter(char c) { return absl::ascii_isalnum(c) || absl::StrContains(".-_:%", c); }

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(absl::string_view text) {
  text = Trim(text);
  const auto invalid = [text](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is not an address: %s; write HOST:PORT, such as node1:7000 or [::1]:7000", Quoted(text),
        why));
  };
  if (text.size() > kMaxAddressBytes)
    return invalid(absl::StrCat("it is too long: the limit is ", kMaxAddressBytes, " bytes"));
  if (absl::StrContains(text, "://")) return invalid("it starts with a scheme");
  const std::size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || text.back() == ']') return invalid("it has no port");

  absl::string_view host = text.substr(0, colon);
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = host.substr(1, host.size() - 2);
  } else if (absl::StrContains(host, ':')) {
    return invalid("an IPv6 host needs brackets");
  }
  if (host.empty()) return invalid("it has no host");
  if (!std::ranges::all_of(host, IsHostCharacter)) {
    return invalid("its host has a character that no host name has");
  }
  const std::optional<int> port = ParseUpTo(text.substr(colon + 1), 65535);
  if (!port) return invalid("its port is not a number from 0 to 65535");
  return HostPort{.host = std::string(host), .port = static_cast<std::uint16_t>(*port)};
}

std::string HostPort::ToString() const {
  if (absl::StrContains(host, ':')) return absl::StrCat("[", host, "]:", port);
  return absl::StrCat(host, ":", port);
}

absl::StatusOr<std::vector<HostPort>> ParseAddressList(absl::string_view text) {
  std::vector<HostPort> addresses;
  for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    MUSTER_ASSIGN_OR_RETURN(addresses.emplace_back(), HostPort::Parse(part));
    if (addresses.back().port == 0) {
      return absl::InvalidArgumentError(Quoted(part) + " has port zero, where nothing listens");
    }
    if (addresses.size() > kMaxListedAddresses) {
      return absl::InvalidArgumentError(
          absl::StrCat("there are more than ", kMaxListedAddresses, " addresses"));
    }
  }
  if (addresses.empty()) return HostPort::Parse("").status();
  return addresses;
}

std::string JoinAddresses(const std::vector<HostPort>& addresses, absl::string_view separator) {
  return absl::StrJoin(addresses, separator, [](std::string* out, const HostPort& address) {
    out->append(address.ToString());
  });
}

SocketAddress::SocketAddress(const sockaddr* address, socklen_t size, std::string name)
    : size_(std::min<socklen_t>(size, sizeof storage_)), name_(std::move(name)) {
  std::memcpy(&storage_, address, size_);
}

HostPort SocketAddress::host_port() const {
  const IpBytes ip = IpOf(get());
  std::array<char, INET6_ADDRSTRLEN> host = {};
  if (IsIpv4(ip)) {
    inet_ntop(AF_INET, &ip[kIpv4Offset], host.data(), host.size());
  } else {
    inet_ntop(AF_INET6, ip.data(), host.data(), host.size());
  }
  const in_port_t port = storage_.ss_family == AF_INET
                             ? reinterpret_cast<const sockaddr_in*>(get())->sin_port
                             : reinterpret_cast<const sockaddr_in6*>(get())->sin6_port;
  return {.host = host.data(), .port = ntohs(port)};
}

bool SocketAddress::is_loopback() const {
  constexpr IpBytes kIpv6Loopback = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
  const IpBytes ip = IpOf(get());
  return IsIpv4(ip) ? ip[kIpv4Offset] == IN_LOOPBACKNET : ip == kIpv6Loopback;
}

bool SocketAddress::is_unspecified() const {
  const IpBytes ip = IpOf(get());
  return ip == kMappedPrefix || ip == IpBytes{};
}

absl::StatusOr<std::vector<SocketAddress>> Resolve(const HostPort& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &first);
  if (error != 0) {
    return absl::Status(
        error == EAI_AGAIN ? absl::StatusCode::kUnavailable : absl::StatusCode::kInvalidArgument,
        absl::StrFormat("cannot resolve the host %s: %s", Quoted(address.host),
                        gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::vector<SocketAddress> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    found.emplace_back(entry->ai_addr, entry->ai_addrlen, address.host);
  }
  return found;
}

absl::StatusOr<Cidr> Cidr::Parse(absl::string_view text) {
  text = Trim(text);
  const std::size_t slash = text.find('/');
  const std::string host(text.substr(0, slash));
  Cidr range;
  range.prefix_ = kMappedPrefix;
  const bool ipv4 = inet_pton(AF_INET, host.c_str(), &range.prefix_[kIpv4Offset]) == 1;
  const int width = ipv4 ? 32 : 128;
  const std::optional<int> bits =
      slash == absl::string_view::npos ? width : ParseUpTo(text.substr(slash + 1), width);
  if (!bits || (!ipv4 && inet_pton(AF_INET6, host.c_str(), range.prefix_.data()) != 1)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is not an address range; write one such as 10.0.0.0/8, fd00::/8 or 192.168.1.7",
        Quoted(text)));
  }
  range.bits_ = 128 - width + *bits;
  return range;
}

bool Cidr::Contains(const SocketAddress& address) const {
  const IpBytes ip = IpOf(address.get());
  for (int bit = 0; bit < bits_; ++bit) {
    if (((ip[bit / 8] ^ prefix_[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

}  // namespace muster
