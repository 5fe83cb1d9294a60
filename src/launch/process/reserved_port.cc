#include "launch/process/reserved_port.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <utility>

#include "base/status.h"
#include "net/socket.h"

namespace muster::launch {

absl::StatusOr<ReservedPort> ReservedPort::Take() {
  // torch listens on all addresses of both families, so the port has to be free on all.
  sockaddr_storage any = {.ss_family = AF_INET6};
  UniqueFd fd(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (fd.valid()) {
    SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    any.ss_family = AF_INET;
    fd.Reset(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  }
  if (!fd.valid() || bind(fd.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any) != 0 ||
      !SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1)) {
    return ErrnoError("cannot reserve a port for MASTER_PORT");
  }
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress address, LocalAddress(fd.get()));
  return ReservedPort{.number = address.host_port().port, .socket = std::move(fd)};
}

}  // namespace muster::launch
