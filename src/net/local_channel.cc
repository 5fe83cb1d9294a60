#include "net/local_channel.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <utility>

#include "base/ids.h"
#include "base/random.h"
#include "net/fork_guard.h"

namespace muster::local {
namespace {

constexpr std::size_t kHeaderBytes = 1 + sizeof(std::uint64_t);

// In the abstract namespace, so that nothing is left behind.
sockaddr_un AddressOf(const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

std::optional<Channel> IfSameUser(UniqueFd socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return std::nullopt;
  }
  const timeval limit = {.tv_usec = 100'000};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return Channel(std::move(socket), peer.pid);
}

}  // namespace

absl::StatusOr<Channel> Channel::Dial(const std::string& address) {
  UniqueFd fd = OpenUninherited([] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); });
  const sockaddr_un target = AddressOf(address);
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0) {
    if (std::optional<Channel> channel = IfSameUser(std::move(fd))) return *std::move(channel);
  }
  return absl::UnavailableError("no `muster run` of this user's is at " + address);
}

void Channel::Send(const Message& message) const {
  std::string bytes(kHeaderBytes, static_cast<char>(message.kind));
  std::memcpy(&bytes[1], &message.number, sizeof message.number);
  bytes += message.text.substr(0, PATH_MAX);
  while (send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

absl::StatusOr<std::optional<Message>> Channel::Receive() const {
  std::array<char, kHeaderBytes + PATH_MAX> bytes = {};
  ssize_t size = recv(fd(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  // A peer that left something unread resets the socket, and what it had sent comes after that.
  if (size < 0 && errno == ECONNRESET) size = recv(fd(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  const auto kind = static_cast<std::uint8_t>(bytes[0]);
  if (std::cmp_less(size, kHeaderBytes) || kind > Raw(Message::Kind::kSave)) {
    return absl::UnavailableError("the channel has closed");
  }
  Message message = {.kind = static_cast<Message::Kind>(kind),
                     .text = {bytes.begin() + kHeaderBytes, bytes.begin() + size}};
  std::memcpy(&message.number, &bytes[1], sizeof message.number);
  return message;
}

absl::StatusOr<Port> Port::Open() {
  Port port;
  port.address_ = "muster-" + RandomToken();
  port.socket_.Reset(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const sockaddr_un address = AddressOf(port.address_);
  if (bind(port.fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(port.fd(), SOMAXCONN) != 0) {
    return ErrnoError("cannot open a socket for the workers");
  }
  return port;
}

std::optional<Channel> Port::Accept() const {
  UniqueFd socket(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
  return socket.valid() ? IfSameUser(std::move(socket)) : std::nullopt;
}

}  // namespace muster::local
