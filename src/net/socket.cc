#include "net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <system_error>
#include <utility>
#include <vector>

#include <absl/strings/cord.h>
#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/text.h"
#include "net/fork_guard.h"

namespace muster {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr absl::string_view kPortTakenKey = "muster/port-taken";

absl::Status Unreachable(int error) {
  return absl::UnavailableError(std::generic_category().message(error));
}

absl::StatusOr<SocketAddress> NameOfEnd(int fd, decltype(&getsockname) query) {
  sockaddr_storage storage = {};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (query(fd, address, &size) != 0) return ErrnoError("cannot read a socket's address");
  return SocketAddress(address, size);
}

// `attach` is bind() or connect().
UniqueFd OpenUnix(const std::string& name, int type, decltype(&connect) attach) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  UniqueFd fd = OpenUninherited([type] { return socket(AF_UNIX, type | SOCK_CLOEXEC, 0); });
  const auto* target = reinterpret_cast<const sockaddr*>(&address);
  return fd.valid() && attach(fd.get(), target, sizeof address) == 0 ? std::move(fd) : UniqueFd();
}

// Linux grows a receive buffer with the pace of reading. A rank reads its connections in turn, so
// each would wait for the others, and BBR takes a closed window for a slow network. Raising the low
// water mark for a moment grows the buffer at once, and unlike SO_RCVBUF lets it grow further.
void OpenReceiveWindow(int socket) {
  for (const int bytes : {2 << 20, 1}) SetOption(socket, SOL_SOCKET, SO_RCVLOWAT, bytes);
}

}  // namespace

bool SetOption(int fd, int level, int name, int value) {
  return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

absl::StatusOr<UniqueFd> ListenTcp(const HostPort& address) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> candidates, Resolve(address));
  int error = 0;
  for (const SocketAddress& candidate : candidates) {
    const int family = candidate.get()->sa_family;
    UniqueFd fd(socket(family, SOCK_STREAM | kSocketFlags, 0));
    if (fd.valid()) {
      // Lets a restart take its port while old connections linger; a live listener still holds it.
      SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
      if (family == AF_INET6) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
      if (bind(fd.get(), candidate.get(), candidate.size()) == 0 &&
          listen(fd.get(), SOMAXCONN) == 0) {
        return fd;
      }
    }
    error = errno;
    // Taking the name's next address would split its callers between two listeners.
    if (error == EADDRINUSE) break;
  }
  absl::Status status = ErrnoError("cannot listen on " + Printable(address.ToString()), error);
  if (error == EADDRINUSE) status.SetPayload(kPortTakenKey, absl::Cord());
  return status;
}

absl::StatusOr<UniqueFd> ListenEverywhere(std::uint16_t port) {
  absl::StatusOr<UniqueFd> both = ListenTcp({"::", port});
  return both.ok() || IsPortTaken(both.status()) ? std::move(both) : ListenTcp({"0.0.0.0", port});
}

bool IsPortTaken(const absl::Status& error) { return error.GetPayload(kPortTakenKey).has_value(); }

absl::StatusOr<SocketAddress> LocalAddress(int fd) { return NameOfEnd(fd, getsockname); }
absl::StatusOr<SocketAddress> PeerAddress(int fd) { return NameOfEnd(fd, getpeername); }

absl::StatusOr<SocketAddress> SourceAddressToward(const SocketAddress& remote) {
  const UniqueFd fd(socket(remote.get()->sa_family, SOCK_DGRAM | kSocketFlags, 0));
  if (!fd.valid() || connect(fd.get(), remote.get(), remote.size()) != 0) {
    const int error = errno;
    return ErrnoError(absl::StrCat("no route to ", remote.host_port().ToString()), error);
  }
  return LocalAddress(fd.get());
}

absl::StatusOr<UniqueFd> StartConnect(const SocketAddress& remote) {
  UniqueFd fd = OpenUninherited(
      [&] { return socket(remote.get()->sa_family, SOCK_STREAM | kSocketFlags, 0); });
  if (!fd.valid()) return Unreachable(errno);
  SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  if (connect(fd.get(), remote.get(), remote.size()) != 0 && errno != EINPROGRESS) {
    return Unreachable(errno);
  }
  return fd;
}

absl::Status ConnectError(int fd) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) != 0) error = errno;
  return error == 0 ? absl::OkStatus() : Unreachable(error);
}

absl::StatusOr<UniqueFd> AcceptTcp(int listener) {
  UniqueFd fd = OpenUninherited([&] { return accept4(listener, nullptr, nullptr, kSocketFlags); });
  if (fd.valid()) {
    SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
    // Every other error is that of the one connection, which is gone.
    return ErrnoError("cannot accept a connection (see ulimit -n)");
  }
  return fd;
}

UniqueFd ListenUnix(const std::string& name, int type) {
  UniqueFd fd = OpenUnix(name, type, bind);
  return fd.valid() && listen(fd.get(), SOMAXCONN) == 0 ? std::move(fd) : UniqueFd();
}

UniqueFd ConnectUnix(const std::string& name, int type) { return OpenUnix(name, type, connect); }

std::optional<ucred> PeerCredentials(int fd) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

void TuneForBulk(int socket) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(socket);
  const absl::StatusOr<SocketAddress> peer = PeerAddress(socket);
  if (!local.ok() || !peer.ok()) return;
  if (local->host_port().host != peer->host_port().host) return OpenReceiveWindow(socket);
  // Within a host there is no congestion to control, and pacing (BBR's) only adds timers.
  constexpr absl::string_view kReno = "reno";
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
}

void CloseIfUnreachable(int socket, absl::Duration silence) {
  if (silence > absl::Hours(9)) return;
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE,
            static_cast<int>(absl::ToInt64Seconds(silence)) + 60);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPCNT, 6);
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

}  // namespace muster
