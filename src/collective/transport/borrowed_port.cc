#include "collective/transport/borrowed_port.h"

#include <utility>

#include "base/status.h"
#include "net/socket.h"

namespace muster {

absl::StatusOr<BorrowedPort> BorrowedPort::Of(Listener& listener) {
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.acceptor().fd()));
  BorrowedPort port;
  port.acceptor_ = listener.shared_acceptor();
  port.bound_ = bound.host_port();
  return port;
}

absl::StatusOr<BorrowedPort::Opening> BorrowedPort::Open() const {
  if (std::shared_ptr<Acceptor> acceptor = IfOpen()) return Opening{std::move(acceptor)};
  // Its own comes first, as a firewall or a forwarding may let no other through.
  absl::StatusOr<UniqueFd> socket = ListenTcp(bound_);
  if (IsPortTaken(socket.status())) socket = ListenTcp({.host = bound_.host});
  MUSTER_RETURN_IF_ERROR(socket.status());
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(socket->get()));
  const std::uint16_t port = bound.host_port().port;
  return Opening{std::make_shared<Acceptor>(*std::move(socket)),
                 port == bound_.port ? std::uint16_t{0} : port};
}

}  // namespace muster
