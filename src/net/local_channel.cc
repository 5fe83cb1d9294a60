#include "net/local_channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <utility>

#include "base/ids.h"
#include "base/random.h"
#include "net/socket.h"

namespace muster::local {
namespace {

constexpr std::size_t kHeaderBytes = 1 + sizeof(std::uint64_t);

std::optional<Channel> IfSameUser(UniqueFd socket) {
  const std::optional<ucred> peer = PeerCredentials(socket.get());
  if (!peer || peer->uid != geteuid()) return std::nullopt;
  const timeval limit = {.tv_usec = 100'000};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return Channel(std::move(socket), peer->pid);
}

}  // namespace

absl::StatusOr<Channel> Channel::Dial(const std::string& address) {
  std::optional<Channel> channel = IfSameUser(ConnectUnix(address, SOCK_SEQPACKET));
  if (channel) return *std::move(channel);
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
  port.socket_ = ListenUnix(port.address_, SOCK_SEQPACKET | SOCK_NONBLOCK);
  if (!port.socket_.valid()) return ErrnoError("cannot open a socket for the workers");
  return port;
}

std::optional<Channel> Port::Accept() const {
  return IfSameUser(UniqueFd(accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC)));
}

}  // namespace muster::local
