#include "collective/transport/shm_handover.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <absl/strings/escaping.h>
#include <openssl/crypto.h>

#include "base/random.h"
#include "base/status.h"
#include "base/wait.h"
#include "collective/transport/file_passing.h"
#include "net/byte_order.h"
#include "net/fork_guard.h"
#include "net/socket.h"

namespace muster {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK;

// The start of an fd address names the socket, which any process can list. The rest is secret.
constexpr std::size_t kNameBytes = 16;

// Peers that are between connecting and delivering, and strangers.
constexpr std::size_t kMaxSilent = 256;

std::string SocketName(const FdAddress& fd_address) {
  return "muster-" +
         absl::BytesToHexString({reinterpret_cast<const char*>(fd_address.data()), kNameBytes});
}

// The fd address, and the sender's position.
using FdMessage = std::array<std::byte, sizeof(FdAddress) + sizeof(std::uint32_t)>;

// The result has no file if this process had no room for another descriptor.
std::optional<ReceivedFd> ReceiveFd(UniqueFd socket, const FdAddress& fd_address) {
  FdMessage message = {};
  std::optional<UniqueFd> file;
  if (ReceiveWithFile(socket.get(), message, file) != std::ssize(message) || !file ||
      CRYPTO_memcmp(message.data(), fd_address.data(), fd_address.size()) != 0) {
    return std::nullopt;
  }
  return ReceivedFd{
      .from = static_cast<int>(LoadLittleEndian<std::uint32_t>(&message[fd_address.size()])),
      .socket = std::move(socket),
      .file = *std::move(file)};
}

}  // namespace

absl::StatusOr<FdListener> FdListener::Open() {
  FdListener fd_listener;
  FillRandom(fd_listener.fd_address_);
  fd_listener.socket_ = ListenUnix(SocketName(fd_listener.fd_address_), kSocketType);
  if (!fd_listener.socket_.valid()) return ErrnoError("cannot listen on a unix socket");
  return fd_listener;
}

void FdListener::Watch(std::vector<pollfd>& fds) const {
  fds.push_back({.fd = socket_.get(), .events = POLLIN});
  for (const UniqueFd& socket : silent_) fds.push_back({.fd = socket.get(), .events = POLLIN});
}

absl::StatusOr<std::vector<ReceivedFd>> FdListener::Collect() {
  std::vector<ReceivedFd> received_fds;
  const auto examine = [&](UniqueFd socket) {
    if (!IsReady({.fd = socket.get(), .events = POLLIN})) {
      if (silent_.size() == kMaxSilent) silent_.erase(silent_.begin());
      silent_.push_back(std::move(socket));
    } else if (std::optional<ReceivedFd> received_fd = ReceiveFd(std::move(socket), fd_address_)) {
      received_fds.push_back(*std::move(received_fd));
    }
  };
  for (UniqueFd& socket : std::exchange(silent_, {})) examine(std::move(socket));

  // The queue is no longer than this, so whatever keeps arriving behind it is not a peer's.
  for (int i = 0; i <= SOMAXCONN; ++i) {
    UniqueFd socket = OpenUninherited(
        [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!socket.valid()) {
      if (errno == EAGAIN) break;
      return ErrnoError("cannot accept on a unix socket (see ulimit -n)");
    }
    examine(std::move(socket));
  }
  if (!std::ranges::all_of(received_fds, &UniqueFd::valid, &ReceivedFd::file)) {
    return ErrnoError("cannot receive shared memory (see ulimit -n)", EMFILE);
  }
  return received_fds;
}

absl::StatusOr<SentSegment> SendSegment(const FdAddress& fd_address, int from, std::size_t bytes) {
  SentSegment sent;
  MUSTER_ASSIGN_OR_RETURN(sent.socket, ReachFdListener(fd_address));
  MUSTER_ASSIGN_OR_RETURN(const UniqueFd file, CreateSegmentFile(bytes));
  MUSTER_ASSIGN_OR_RETURN(sent.segment, MapSegment(file, bytes));
  MUSTER_RETURN_IF_ERROR(SendFd(sent.socket, fd_address, from, file));
  return sent;
}

absl::StatusOr<UniqueFd> ReachFdListener(const FdAddress& fd_address) {
  UniqueFd fd = ConnectUnix(SocketName(fd_address), kSocketType);
  if (!fd.valid()) return ErrnoError("it is gone, or on another host or network namespace");
  return fd;
}

absl::Status SendFd(const UniqueFd& socket, const FdAddress& fd_address, int from,
                    const UniqueFd& file) {
  FdMessage message = {};
  std::ranges::copy(fd_address, message.begin());
  StoreLittleEndian(&message[fd_address.size()], static_cast<std::uint32_t>(from));
  if (SendWithFile(socket.get(), message, file) == std::ssize(message)) return absl::OkStatus();
  // The limit also counts the descriptors that all of a user's processes have on their way.
  if (errno == ETOOMANYREFS) return ErrnoError("cannot pass shared memory (see ulimit -n)", EMFILE);
  return ErrnoError("cannot pass shared memory over a unix socket");
}

}  // namespace muster
