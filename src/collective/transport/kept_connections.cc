#include "collective/transport/kept_connections.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"

namespace muster {
namespace {

constexpr absl::Duration kTimeToDrain = absl::Milliseconds(200);

// False once there is no more to do.
bool Advance(Draining& one, std::span<std::byte> scratch) {
  constexpr std::array<std::byte, 1> kLastByte = {};
  Connection& connection = one.connection;
  if (connection.received() > one.peer_end) return false;
  if (connection.sent() < one.own_end && !connection.Send(kLastByte)) return false;
  const auto due = std::min<std::uint64_t>(one.peer_end - connection.received(), scratch.size());
  return (due == 0 || connection.Receive(scratch.first(due))) && !one.done();
}

pollfd WatchOf(const Draining& one) {
  return one.connection.Watch(
      static_cast<std::int16_t>((one.connection.sent() < one.own_end ? POLLOUT : 0) |
                                (one.connection.received() < one.peer_end ? POLLIN : 0)));
}

}  // namespace

void KeptConnections::Keep(const std::string& address, std::uint64_t generation,
                           std::vector<Connection> link) {
  for (int index = 0; Connection & connection : link)
    table_[{address, ++index}] = {generation, std::move(connection)};
}

absl::Status Drain(std::span<Draining* const> all, const Cancellation* cancellation) {
  const absl::Time deadline = MonotonicNow() + kTimeToDrain;
  std::vector<Draining*> open(all.begin(), all.end());
  std::vector<std::byte> scratch(all.empty() ? 0 : std::size_t{64} << 10U);
  std::vector<pollfd> fds;
  while (true) {
    std::erase_if(open, [&](Draining* one) { return !Advance(*one, scratch); });
    if (open.empty() || MonotonicNow() >= deadline) return absl::OkStatus();
    fds.clear();
    for (const Draining* one : open) fds.push_back(WatchOf(*one));
    MUSTER_RETURN_IF_ERROR(WaitReady(fds, deadline, cancellation).status());
  }
}

}  // namespace muster
