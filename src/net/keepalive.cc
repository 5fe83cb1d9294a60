#include "net/keepalive.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "net/socket.h"

namespace muster {

void CloseIfUnreachable(int socket, absl::Duration silence) {
  if (silence > absl::Hours(9)) return;
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE,
            static_cast<int>(absl::ToInt64Seconds(silence)) + 60);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPCNT, 6);
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

}  // namespace muster
