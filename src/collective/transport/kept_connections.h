#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "muster/cancellation.h"
#include "net/connection.h"

namespace muster {

// The data connections of a rank's last communicator, for its next one. Those between ranks that
// stay then need no new handshake, and keep their congestion windows. Not thread-safe.
class KeptConnections {
 public:
  struct Kept {
    std::uint64_t generation = 0;  // Of the communicator that last had it.
    Connection connection;
  };
  // By the peer's address, and the connection's index in its link.
  using Table = std::map<std::pair<std::string, int>, Kept>;

  void Keep(const std::string& address, std::uint64_t generation, std::vector<Connection> link);
  Table TakeAll() { return std::exchange(table_, {}); }

  void NoteReuse() { ++reused_; }
  std::size_t reused() const { return reused_; }

 private:
  Table table_;
  std::size_t reused_ = 0;
};

// A kept connection may hold the frames of a call that failed. Each end sends one byte more, which
// shows that the path still works, and discards all that comes until the other's.
struct Draining {
  explicit Draining(Connection kept) : connection(std::move(kept)) {}

  bool done() const { return connection.sent() == own_end && connection.received() == peer_end; }

  Connection connection;
  std::uint64_t own_end = connection.sent() + connection.half_sent() + 1;
  std::uint64_t peer_end = 0;
};

// It gives up on those that take longer than a new connection would.
absl::Status Drain(std::span<Draining* const> all, const Cancellation* cancellation);

}  // namespace muster
