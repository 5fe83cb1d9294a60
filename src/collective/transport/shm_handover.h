#pragma once

#include <poll.h>

#include <array>
#include <cstddef>
#include <vector>

#include <absl/status/statusor.h>

#include "base/posix.h"
#include "collective/transport/shm_segment.h"

namespace muster {

// Passes a segment's file between two processes of a host, over a unix socket with an abstract
// name. Reaching that socket is the test of being on one host. Nothing here blocks.

// Where to deliver, and the secret that tells a peer from any other process that finds the socket.
// It travels over the peer's authenticated connection.
using FdAddress = std::array<std::byte, 32>;

struct ReceivedFd {
  int from = 0;
  UniqueFd socket;  // Still connected to the sender.
  UniqueFd file;
};

class FdListener {
 public:
  static absl::StatusOr<FdListener> Open();

  const FdAddress& fd_address() const { return fd_address_; }

  // Appends what to wait for before the next Collect().
  void Watch(std::vector<pollfd>& fds) const;

  // Everything for which SendFd() has returned. A few connections that have sent nothing yet are
  // kept, and the others are dropped.
  absl::StatusOr<std::vector<ReceivedFd>> Collect();

 private:
  FdListener() = default;

  UniqueFd socket_;
  FdAddress fd_address_ = {};
  std::vector<UniqueFd> silent_;  // Oldest first.
};

struct SentSegment {
  UniqueFd socket;  // Still connected to the fd listener.
  Segment segment;
};

// Makes a segment, and delivers it.
absl::StatusOr<SentSegment> SendSegment(const FdAddress& fd_address, int from, std::size_t bytes);

// A connection to the fd listener, or an error if it is out of this process's reach.
absl::StatusOr<UniqueFd> ReachFdListener(const FdAddress& fd_address);
absl::Status SendFd(const UniqueFd& socket, const FdAddress& fd_address, int from,
                    const UniqueFd& file);

}  // namespace muster
