#pragma once

#include <poll.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "net/connection.h"
#include "net/link_tls.h"

// One end of a link's TLS, for tests that play a peer. Each call blocks.
namespace muster::test {

inline bool AwaitReadable(const Connection& connection) {
  constexpr int kHangMilliseconds = 300'000;
  pollfd entry = connection.Watch(POLLIN);
  return poll(&entry, 1, kHangMilliseconds) == 1;
}

// False if the connection ends first.
inline bool ReceiveWhole(Connection& connection, std::span<std::byte> message) {
  for (std::size_t filled = 0; filled < message.size();) {
    if (!AwaitReadable(connection) || !connection.ReceiveSome(message, filled)) return false;
  }
  return true;
}

// An invalid connection if the handshake fails. The accepting end takes any name for its key.
inline Connection Shake(UniqueFd socket, const std::string& token, bool dial) {
  LinkTls tls;
  Connection connection(std::move(socket));
  connection.StartTls(dial ? tls.Dial(LinkKey::Of(token)) : tls.Accept());
  std::optional<bool> done = connection.Handshake();
  while (done == false && (tls.awaits_key() || AwaitReadable(connection))) {
    if (tls.awaits_key()) tls.Admit(LinkKey::Of(token));
    done = connection.Handshake();
  }
  return done == true ? std::move(connection) : Connection();
}

}  // namespace muster::test
