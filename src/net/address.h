#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace muster {

// A host, by name or number, and a port.
struct HostPort {
  std::string host;  // IPv6 without brackets.
  std::uint16_t port = 0;

  // Reads "name:1", "1.2.3.4:1" or "[::1]:1", with any surrounding space.
  static absl::StatusOr<HostPort> Parse(absl::string_view text);
  std::string ToString() const;
  bool operator==(const HostPort&) const = default;
};

// A job's coordinators, of which one leads at a time.
inline constexpr std::size_t kMaxListedAddresses = 16;

// Reads "a:1,b:2". No port may be zero.
absl::StatusOr<std::vector<HostPort>> ParseAddressList(absl::string_view text);
std::string JoinAddresses(const std::vector<HostPort>& addresses,
                          absl::string_view separator = ",");

// A numeric IPv4 or IPv6 address and a port.
class SocketAddress {
 public:
  SocketAddress(const sockaddr* address, socklen_t size, std::string name = "");

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }
  HostPort host_port() const;  // An IPv4-mapped address is shown as IPv4.
  bool is_loopback() const;
  bool is_unspecified() const;
  // The host as it was given to Resolve(), which is what a certificate must name; else its number.
  std::string name() const { return name_.empty() ? host_port().host : name_; }

 private:
  sockaddr_storage storage_ = {};
  socklen_t size_ = 0;
  std::string name_;
};

// At least one address, or an error that names the host.
absl::StatusOr<std::vector<SocketAddress>> Resolve(const HostPort& address);

// A range of addresses.
class Cidr {
 public:
  // Reads "10.0.0.0/8", "fd00::/8", or one address.
  static absl::StatusOr<Cidr> Parse(absl::string_view text);
  bool Contains(const SocketAddress& address) const;

 private:
  std::array<std::uint8_t, 16> prefix_ = {};  // IPv4 in its IPv6-mapped form.
  int bits_ = 128;
};

}  // namespace muster
