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
constexpr std::size_t kStride = std::size_t{1} << 30;

// A shorter share of a payload is not worth a system call of its own.
constexpr std::size_t kLeastShare = std::size_t{16} << 10;

// Within a host there is no congestion to control, and pacing (BBR's) only adds timers.
void StopPacingWithinHost(int socket) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(socket);
  const absl::StatusOr<SocketAddress> peer = PeerAddress(socket);
  if (!local.ok() || !peer.ok() || local->host_port().host != peer->host_port().host) return;
  constexpr absl::string_view kReno = "reno";
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
}

// One direction of a link: how far the current frame has come on each connection.
class Progress {
 public:
  // Offers each connection the rest of its share through `move`, which is sendmsg() or recvmsg().
  template <typename Move>
  Io Advance(std::span<const UniqueFd> sockets, const FrameHeader& header,
             std::span<const std::byte> payload, const Move& move) {
    const std::size_t shares = std::clamp(payload.size() / kLeastShare, 1UL, sockets.size());
    bool moved = false;
    for (std::size_t i = 0; i < shares; ++i) {
      if (finished(i)) continue;
      const Chunk share =
          shares == 1 ? Chunk{.end = payload.size()}
                      : ChunkOf(payload.size(), static_cast<int>(shares), static_cast<int>(i));
      const std::span<const std::byte> head(header.data(), i == 0 ? FrameHeader::kBytes : 0);
      std::array<iovec, 2> parts =
          Remainder(head, payload.subspan(share.begin, share.size()), done_[i]);
      msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      const ssize_t count = move(sockets[i].get(), message);
      if (count < 0 && ShouldRetry(errno)) continue;
      if (count <= 0) return Io::kClosed;
      moved = true;
      done_[i] += static_cast<std::size_t>(count);
      if (done_[i] == head.size() + share.size()) finished_ |= 1U << i;
    }
    shares_ = shares;
    if (finished_ != (1U << shares) - 1) return moved ? Io::kPartial : Io::kBlocked;
    std::fill_n(done_.begin(), shares, 0);
    finished_ = 0;
    shares_ = kUnknown;
    return Io::kDone;
  }

  bool has_header() const { return done_[0] >= FrameHeader::kBytes; }

  // Whether the frame that was last tried still needs connection `i`.
  bool needs(std::size_t i) const { return i < shares_ && !finished(i); }

 private:
  static constexpr std::size_t kUnknown = Communicator::kMaxConnections;

  bool finished(std::size_t i) const { return (finished_ & (1U << i)) != 0; }

  // What is left of `head` and `body` after their first `done` bytes.
  static std::array<iovec, 2> Remainder(std::span<const std::byte> head,
                                        std::span<const std::byte> body, std::size_t done) {
    body = body.subspan(done - std::min(done, head.size()));
    head = head.subspan(std::min(done, head.size()));
    // NOLINTBEGIN(*-const-cast): iovec serves both directions.
    return {{{const_cast<std::byte*>(head.data()), head.size()},
             {const_cast<std::byte*>(body.data()), body.size()}}};
    // NOLINTEND(*-const-cast)
  }

  std::array<std::size_t, Communicator::kMaxConnections> done_ = {};
  std::uint32_t finished_ = 0;
  std::size_t shares_ = kUnknown;
};

class TcpLink final : public Link {
 public:
  explicit TcpLink(std::vector<UniqueFd> sockets)
      : sockets_(std::move(sockets)), scratch_(AllocateAligned(kLinkCapacity)) {
    for (const UniqueFd& socket : sockets_) StopPacingWithinHost(socket.get());
  }

  Transport transport() const override { return Transport::kTcp; }
  std::size_t stride() const override { return kStride; }

  Io Send(const OutgoingFrame& frame) override {
    return sent_.Advance(sockets_, frame.header, frame.payload, [](int socket, msghdr& message) {
      return sendmsg(socket, &message, MSG_NOSIGNAL);
    });
  }

  Io Receive(IncomingFrame& frame) override {
    frame.payload = frame.lend ? scratch_.get() : frame.destination;
    const Io io =
        received_.Advance(sockets_, frame.arrived, {frame.payload, frame.bytes},
                          [](int socket, msghdr& message) { return recvmsg(socket, &message, 0); });
    // A peer in another call may never send as much as is due, so compare as soon as possible.
    const bool has_header = io == Io::kDone || received_.has_header();
    return has_header && frame.arrived != frame.due ? Io::kMismatch : io;
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& fds) override {
    for (std::size_t i = 0; i < sockets_.size(); ++i) {
      const int events = (sending && sent_.needs(i) ? POLLOUT : 0) |
                         (receiving && received_.needs(i) ? POLLIN : 0);
      if (events == 0) continue;
      fds.push_back(
          {.fd = sockets_[i].get(), .events = static_cast<decltype(pollfd::events)>(events)});
    }
  }

 private:
  std::vector<UniqueFd> sockets_;
  AlignedBytes scratch_;
  Progress sent_;
  Progress received_;
};

}  // namespace

std::unique_ptr<Link> NewTcpLink(std::vector<UniqueFd> sockets) {
  return std::make_unique<TcpLink>(std::move(sockets));
}

}  // namespace muster
