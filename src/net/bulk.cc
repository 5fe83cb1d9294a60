#include "net/bulk.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "net/socket.h"

namespace muster {
namespace {

// Linux grows a receive buffer with the pace of reading. A rank reads its connections in turn, so
// each would wait for the others, and BBR takes a closed window for a slow network. Raising the low
// water mark for a moment grows the buffer at once, and unlike SO_RCVBUF lets it grow further.
void OpenReceiveWindow(int socket) {
  for (const int bytes : {2 << 20, 1}) SetOption(socket, SOL_SOCKET, SO_RCVLOWAT, bytes);
}

}  // namespace

void TuneForBulk(int socket) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(socket);
  const absl::StatusOr<SocketAddress> peer = PeerAddress(socket);
  if (!local.ok() || !peer.ok()) return;
  if (local->host_port().host != peer->host_port().host) return OpenReceiveWindow(socket);
  // Within a host there is no congestion to control, and pacing (BBR's) only adds timers.
  constexpr absl::string_view kReno = "reno";
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
}

}  // namespace muster
