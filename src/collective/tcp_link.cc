#include "collective/tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <utility>

#include "collective/aligned_bytes.h"
#include "net/socket.h"

namespace muster {
namespace {

// A frame's length has 32 bits.
constexpr std::size_t kLongestFrame = std::size_t{1} << 30;

// Two of loopback's packets. A rank that writes more before it reads leaves its peer's data to go
// cold.
constexpr std::size_t kLongestWrite = 130'944;

// Connections take turns of this much, and so of whole frames. Were each frame shared among all,
// each connection would be fed at the pace of the slowest, which BBR takes for that of the network.
constexpr std::size_t kTurnBytes = std::size_t{255} << 10;

// What is left of a frame after its first `done` bytes.
std::array<iovec, 2> Remainder(const FrameHeader& header, std::span<const std::byte> payload,
                               std::size_t done) {
  const std::size_t of_header = std::min(done, FrameHeader::kBytes);
  payload = payload.subspan(done - of_header);
  // NOLINTBEGIN(*-const-cast): iovec serves both directions.
  return {{{const_cast<std::byte*>(header.data()) + of_header, FrameHeader::kBytes - of_header},
           {const_cast<std::byte*>(payload.data()), payload.size()}}};
  // NOLINTEND(*-const-cast)
}

// Where one direction of a link has come to.
struct Cursor {
  std::size_t connection = 0;
  std::size_t of_turn = 0;  // Bytes in whole frames.
  std::size_t of_frame = 0;

  // Takes in a system call's result.
  Io Advance(ssize_t count, std::size_t payload_bytes, std::size_t connections) {
    if (count <= 0) return count < 0 && ShouldRetry(errno) ? Io::kBlocked : Io::kClosed;
    of_frame += static_cast<std::size_t>(count);
    if (of_frame < FrameHeader::kBytes + payload_bytes) return Io::kPartial;
    of_turn += std::exchange(of_frame, 0);
    if (of_turn >= kTurnBytes) *this = {.connection = (connection + 1) % connections};
    return Io::kDone;
  }
};

// Linux grows a receive buffer with the pace of reading. A rank reads its connections in turn, so
// each would wait for the others, and BBR takes a closed window for a slow network. Raising the low
// water mark for a moment grows the buffer at once, and unlike SO_RCVBUF lets it grow further.
void OpenReceiveWindow(int socket) {
  for (const int bytes : {2 << 20, 1})
    setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

void Tune(int socket) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(socket);
  const absl::StatusOr<SocketAddress> peer = PeerAddress(socket);
  if (!local.ok() || !peer.ok()) return;
  if (local->host_port().host != peer->host_port().host) return OpenReceiveWindow(socket);
  // Within a host there is no congestion to control, and pacing (BBR's) only adds timers.
  constexpr absl::string_view kReno = "reno";
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
}

class TcpLink final : public Link {
 public:
  explicit TcpLink(std::vector<UniqueFd> sockets)
      : sockets_(std::move(sockets)), scratch_(AllocateAligned(kLinkCapacity)) {
    for (const UniqueFd& socket : sockets_) Tune(socket.get());
  }

  Transport transport() const override { return Transport::kTcp; }
  std::size_t stride() const override { return sockets_.size() == 1 ? kLongestFrame : kTurnBytes; }

  Io Send(const FrameHeader& label, std::span<const std::byte> payload) override {
    const FrameHeader header = label.WithLength(payload.size());
    std::array<iovec, 2> parts = Remainder(header, payload, sent_.of_frame);
    parts[1].iov_len = std::min(parts[1].iov_len, kLongestWrite - parts[0].iov_len);
    const msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t count = sendmsg(SocketAt(sent_), &message, MSG_NOSIGNAL);
    return sent_.Advance(count, payload.size(), sockets_.size());
  }

  Io Receive(IncomingFrame& frame) override {
    frame.payload = frame.lend ? scratch_.get() : frame.destination;
    std::array<iovec, 2> parts =
        Remainder(frame.arrived, {frame.payload, frame.bytes}, received_.of_frame);
    msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t count = recvmsg(SocketAt(received_), &message, 0);
    const Io io = received_.Advance(count, frame.bytes, sockets_.size());
    // A peer in another call may never send as much as is due, so compare as soon as possible.
    const bool has_header = io == Io::kDone || received_.of_frame >= FrameHeader::kBytes;
    return has_header && frame.arrived != frame.due ? Io::kMismatch : io;
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& fds) override {
    if (sending) fds.push_back({.fd = SocketAt(sent_), .events = POLLOUT});
    if (receiving) fds.push_back({.fd = SocketAt(received_), .events = POLLIN});
  }

 private:
  int SocketAt(const Cursor& cursor) const { return sockets_[cursor.connection].get(); }

  std::vector<UniqueFd> sockets_;
  AlignedBytes scratch_;
  Cursor sent_;
  Cursor received_;
};

}  // namespace

std::unique_ptr<Link> NewTcpLink(std::vector<UniqueFd> sockets) {
  return std::make_unique<TcpLink>(std::move(sockets));
}

}  // namespace muster
