#include "coordinator/server/protocol_mux.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/fork_guard.h"
#include "net/socket.h"
#include "net/tls.h"

namespace muster {
namespace {

// How HTTP/2 begins. No method of HTTP/1 shares its first three bytes.
constexpr std::string_view kGrpcPreface = "PRI";

// One that is silent this long, or is crowded out, is left to gRPC and its own time limit.
constexpr absl::Duration kTimeToSpeak = absl::Seconds(30);
constexpr std::size_t kMaxPending = 256;

std::string PeekAtPreface(const UniqueFd& socket, std::size_t most) {
  std::string start(most, '\0');
  start.resize(std::max<ssize_t>(recv(socket.get(), start.data(), start.size(), MSG_PEEK), 0));
  return start;
}

// With an alert, so that the client knows why. A hello left unread would reset the connection.
void RefuseTls(UniqueFd socket, std::size_t hello_bytes) {
  constexpr std::array<char, 7> kHandshakeFailure = {21, 3, 3, 0, 2, 2, 40};
  std::string hello(hello_bytes, '\0');
  recv(socket.get(), hello.data(), hello.size(), 0);
  send(socket.get(), kHandshakeFailure.data(), kHandshakeFailure.size(), MSG_NOSIGNAL);
}

}  // namespace

ProtocolMux::ProtocolMux(UniqueFd listener, std::shared_ptr<Cancellation> stop, Options options)
    : listener_(std::move(listener)),
      stop_(std::move(stop)),
      options_(std::move(options)),
      thread_([this] { Run(); }) {
  MarkUninherited(listener_.get());
}

ProtocolMux::~ProtocolMux() {
  stop_->Cancel(absl::CancelledError());
  thread_.join();
}

void ProtocolMux::Run() {
  std::vector<pollfd> fds;
  while (!stop_->cancelled()) {
    // When descriptors have run out the listener stays readable, so watching it would spin.
    const bool has_room = AcceptSome();
    absl::Time wake_at =
        has_room ? absl::InfiniteFuture() : MonotonicNow() + absl::Milliseconds(100);
    if (!pending_.empty()) wake_at = std::min(wake_at, pending_.front().deadline);

    fds.clear();
    for (const PendingConnection& connection : pending_)
      fds.push_back({connection.fd.get(), POLLIN, 0});
    fds.push_back({stop_->fd(), POLLIN, 0});
    if (has_room) fds.push_back({listener_.get(), POLLIN, 0});
    WaitReadyUninterruptibly(fds, wake_at);

    const absl::Time now = MonotonicNow();
    for (std::size_t i = 0; i < pending_.size(); ++i) {
      const bool overflows = pending_.size() - i > kMaxPending;
      if (fds[i].revents != 0 || overflows || now >= pending_[i].deadline) {
        Sort(pending_[i], /*last_chance=*/true);
      }
    }
    std::erase_if(pending_,
                  [](const PendingConnection& connection) { return !connection.fd.valid(); });
  }
}

// False if the process can take no more for now.
bool ProtocolMux::AcceptSome() {
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  for (std::size_t count = 0; count < kMaxPending; ++count) {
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
    PendingConnection connection = {std::move(fd), *peer, MonotonicNow() + kTimeToSpeak};
    Await(connection, kTlsHeaderBytes);
    Sort(connection, /*last_chance=*/!options_.http && !options_.tls);
    if (connection.fd.valid()) pending_.push_back(std::move(connection));
  }
  return true;
}

void ProtocolMux::WarnOfOverflow() {
  if (std::exchange(warned_, true)) return;
  LogWarning("the server cannot take more connections; raise its limit with ulimit -n");
}

// So that it is readable only once it has said enough, or has closed.
void ProtocolMux::Await(PendingConnection& connection, std::size_t bytes) {
  connection.awaited = bytes;
  SetOption(connection.fd.get(), SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(bytes));
}

void ProtocolMux::Sort(PendingConnection& connection, bool last_chance) const {
  const std::string start = PeekAtPreface(connection.fd, connection.awaited);
  const bool spoke = start.size() == connection.awaited;
  if (!spoke && !last_chance) return;
  const std::optional<std::size_t> hello = spoke ? HandshakeRecordBytes(start) : std::nullopt;
  if (hello > start.size()) return Await(connection, *hello);
  if (hello && !options_.tls) return RefuseTls(std::move(connection.fd), *hello);
  Await(connection, 1);

  Protocol protocol = {.http = spoke && !start.starts_with(kGrpcPreface), .tls = hello.has_value()};
  if (protocol.tls) {
    // gRPC offers HTTP/2 alone, and browsers offer HTTP/1.1 beside it.
    const std::vector<std::string> offered = OfferedProtocols(start);
    protocol.http =
        std::ranges::count(offered, "h2") == 0 || std::ranges::count(offered, "http/1.1") > 0;
  }
  protocol.http &= options_.http;
  options_.serve(std::move(connection.fd), connection.peer, protocol);
}

}  // namespace muster
