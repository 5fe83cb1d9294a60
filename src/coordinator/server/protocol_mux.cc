#include "coordinator/server/protocol_mux.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/strings/match.h>

#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/fork_guard.h"
#include "net/socket.h"
#include "rpc/stream/frames.h"

namespace muster {
namespace {

// How HTTP/2 begins. No method of HTTP/1 shares its first three bytes.
constexpr std::string_view kGrpcPreface = "PRI";

constexpr absl::Duration kTimeToSpeak = absl::Seconds(30);
constexpr std::size_t kMostAtOnce = 256;

std::string PeekAtPreface(const UniqueFd& socket, std::size_t most) {
  std::string start(most, '\0');
  start.resize(std::max<ssize_t>(recv(socket.get(), start.data(), start.size(), MSG_PEEK), 0));
  return start;
}

// With an alert, so that the client knows why. A hello left unread would reset the connection.
void RefuseTls(const UniqueFd& socket, std::size_t hello_bytes) {
  constexpr std::array<char, 7> kHandshakeFailure = {21, 3, 3, 0, 2, 2, 40};
  std::string hello(hello_bytes, '\0');
  recv(socket.get(), hello.data(), hello.size(), 0);
  send(socket.get(), kHandshakeFailure.data(), kHandshakeFailure.size(), MSG_NOSIGNAL);
}

ProtocolMux::Kind KindOf(const std::string& start, bool tls) {
  using Kind = ProtocolMux::Kind;
  if (!tls) {
    if (absl::StartsWith(kStreamPreface, start)) return Kind::kStream;
    return start.starts_with(kGrpcPreface) ? Kind::kGrpc : Kind::kHttp;
  }
  const std::vector<std::string> offered = OfferedProtocols(start);
  const auto offers = [&](const char* name) { return std::ranges::count(offered, name) > 0; };
  if (offers(kStreamAlpn)) return Kind::kStream;
  // gRPC offers HTTP/2 alone, and browsers offer HTTP/1.1 beside it.
  return offers("h2") && !offers("http/1.1") ? Kind::kGrpc : Kind::kHttp;
}

}  // namespace

absl::StatusOr<ProtocolMux::Waits> ProtocolMux::Waits::Create() {
  Waits waits = {UniqueFd(epoll_create1(EPOLL_CLOEXEC))};
  if (!waits.epoll.valid()) return ErrnoError("cannot wait for connections");
  MUSTER_ASSIGN_OR_RETURN(waits.stop, Cancellation::Create());
  return waits;
}

ProtocolMux::ProtocolMux(UniqueFd listener, Waits waits, Options options)
    : listener_(std::move(listener)),
      waits_(std::move(waits)),
      options_(std::move(options)),
      thread_([this] { Run(); }) {
  MarkUninherited(listener_.get());
}

ProtocolMux::~ProtocolMux() {
  waits_.stop->Cancel(absl::CancelledError());
  thread_.join();
}

void ProtocolMux::Run() {
  while (!waits_.stop->cancelled()) {
    // When descriptors have run out the listener stays readable, so watching it would spin.
    const bool has_room = AcceptSome();
    absl::Time wake_at =
        has_room ? absl::InfiniteFuture() : MonotonicNow() + absl::Milliseconds(100);
    if (!pending_.empty()) wake_at = std::min(wake_at, pending_.begin()->second.deadline);

    std::array<pollfd, 3> fds = {{{waits_.epoll.get(), POLLIN, 0},
                                  {waits_.stop->fd(), POLLIN, 0},
                                  {has_room ? listener_.get() : -1, POLLIN, 0}}};
    WaitReadyUninterruptibly(fds, wake_at);
    if (fds[0].revents != 0) SortThoseThatSpoke();
    while (!pending_.empty() && pending_.begin()->second.deadline <= MonotonicNow()) {
      pending_.erase(pending_.begin());
    }
  }
}

void ProtocolMux::SortThoseThatSpoke() {
  std::array<epoll_event, kMostAtOnce> events;
  const int count = epoll_wait(waits_.epoll.get(), events.data(), kMostAtOnce, 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    auto entry = pending_.extract(event.data.u64);
    if (!entry) continue;
    epoll_ctl(waits_.epoll.get(), EPOLL_CTL_DEL, entry.mapped().fd.get(), nullptr);
    Sort(entry.key(), std::move(entry.mapped()), /*last_chance=*/true);
  }
}

// False if the process can take no more for now.
bool ProtocolMux::AcceptSome() {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  for (std::size_t count = 0; count < kMostAtOnce; ++count) {
    UniqueFd fd = OpenUninherited(
        [&] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (!fd.valid()) {
      const bool full = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
      if (full) WarnOfOverflow();
      return !full;
    }
    // A new descriptor has the lowest number that is free.
    if (std::cmp_greater_equal(fd.get() + kSpareDescriptors, descriptors.rlim_cur)) {
      WarnOfOverflow();
      continue;
    }
    const absl::StatusOr<SocketAddress> peer = PeerAddress(fd.get());
    if (!peer.ok() || !options_.opens(fd.get(), *peer)) continue;
    SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    Sort(++arrivals_, {std::move(fd), *peer, MonotonicNow() + kTimeToSpeak},
         /*last_chance=*/!options_.http && !options_.streams && !options_.tls);
  }
  return true;
}

void ProtocolMux::WarnOfOverflow() {
  if (std::exchange(warned_, true)) return;
  LogWarning("the server cannot take more connections; raise its limit with ulimit -n");
}

// Serves it, or keeps it until it has said more.
void ProtocolMux::Sort(std::uint64_t number, PendingConnection connection, bool last_chance) {
  const int fd = connection.fd.get();
  const std::string start = PeekAtPreface(connection.fd, connection.awaited);
  const bool spoke = start.size() == connection.awaited;
  const std::optional<std::size_t> hello = spoke ? HandshakeRecordBytes(start) : std::nullopt;
  if (spoke ? hello > start.size() : !last_chance) {
    // It is then readable only once it has said enough, or has closed.
    connection.awaited = hello.value_or(connection.awaited);
    SetOption(fd, SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(connection.awaited));
    epoll_event event = {.events = EPOLLIN, .data = {.u64 = number}};
    if (epoll_ctl(waits_.epoll.get(), EPOLL_CTL_ADD, fd, &event) == 0) {
      pending_.emplace(number, std::move(connection));
    }
    return;
  }
  if (hello && !options_.tls) return RefuseTls(connection.fd, *hello);
  SetOption(fd, SOL_SOCKET, SO_RCVLOWAT, 1);

  Kind kind = spoke ? KindOf(start, hello.has_value()) : Kind::kGrpc;
  if (kind == Kind::kStream && !options_.streams) kind = Kind::kHttp;
  if (kind == Kind::kHttp && !options_.http) kind = Kind::kGrpc;
  options_.serve(std::move(connection.fd), connection.peer, {kind, hello.has_value()});
}

}  // namespace muster
