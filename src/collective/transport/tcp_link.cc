#include "collective/transport/tcp_link.h"

#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "collective/kernels/aligned_bytes.h"
#include "net/socket.h"

namespace muster {
namespace {

// A frame's length has 32 bits.
constexpr std::size_t kLongestFrame = std::size_t{1} << 30;

// A rank that writes more before it reads leaves its peer's data to go cold. It is a little
// over a power of two, so that a payload of that length takes one write.
constexpr std::size_t kLongestWrite = (std::size_t{1} << 20) + 128;

// A long payload's header is padded to a cache line. The kernel copies with `rep movsb`, which on
// some processors takes several times as long if the target lies 1 to 31 bytes further into its
// page than the source. So it would for every array that starts at a page, or where malloc puts it.
constexpr std::size_t kPaddedHeader = 64;
constexpr std::size_t kLongestUnpadded = 1024;

// Copying a payload this short next to its header is quicker than a call that takes two parts.
constexpr std::size_t kLongestJoined = 4096;

// Connections take turns of this much, and so of whole frames. Were each frame shared among all,
// each connection would be fed at the pace of the slowest, which BBR takes for that of the network.
constexpr std::size_t kTurnBytes = std::size_t{255} << 10;

// What is left of a frame's two parts after its first `done` bytes.
std::array<iovec, 2> Remainder(std::span<std::byte> header, std::span<const std::byte> payload,
                               std::size_t done) {
  const std::size_t of_header = std::min(done, header.size());
  payload = payload.subspan(done - of_header);
  return {{{header.data() + of_header, header.size() - of_header},
           // NOLINTNEXTLINE(*-const-cast): iovec serves both directions.
           {const_cast<std::byte*>(payload.data()), payload.size()}}};
}

// Where one direction of a link has come to.
struct Cursor {
  std::size_t connection = 0;
  std::size_t of_turn = 0;  // Bytes in whole frames.
  std::size_t of_frame = 0;

  // Takes in a system call's result.
  Io Advance(ssize_t count, std::size_t frame_bytes, std::size_t connections) {
    if (count <= 0) return count < 0 && ShouldRetry(errno) ? Io::kBlocked : Io::kClosed;
    of_frame += static_cast<std::size_t>(count);
    if (of_frame < frame_bytes) return Io::kPartial;
    of_turn += std::exchange(of_frame, 0);
    if (of_turn >= kTurnBytes) *this = {.connection = (connection + 1) % connections};
    return Io::kDone;
  }
};

class TcpLink final : public Link {
 public:
  explicit TcpLink(std::vector<UniqueFd> sockets)
      : sockets_(std::move(sockets)),
        outgoing_(kPaddedHeader + kLongestJoined),
        incoming_(AllocateAligned(kPaddedHeader + kLinkCapacity)) {
    for (const UniqueFd& socket : sockets_) TuneForBulk(socket.get());
  }

  Transport transport() const override { return Transport::kTcp; }
  std::size_t stride() const override { return sockets_.size() == 1 ? kLongestFrame : kTurnBytes; }

  Io Send(const FrameHeader& label, std::span<const std::byte> payload) override {
    const std::span header(outgoing_.data(), HeaderBytes(payload.size()));
    const std::size_t bytes = header.size() + payload.size();
    const std::size_t done = sent_.of_frame;
    std::memcpy(header.data(), label.WithLength(payload.size()).data(), FrameHeader::kBytes);
    ssize_t count = 0;
    if (payload.size() <= kLongestJoined) {
      if (!payload.empty())
        std::memcpy(header.data() + header.size(), payload.data(), payload.size());
      count = send(SocketAt(sent_), header.data() + done, bytes - done, MSG_NOSIGNAL);
    } else {
      std::array<iovec, 2> parts = Remainder(header, payload, done);
      parts[1].iov_len = std::min(parts[1].iov_len, kLongestWrite - parts[0].iov_len);
      const msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      count = sendmsg(SocketAt(sent_), &message, MSG_NOSIGNAL);
    }
    return sent_.Advance(count, bytes, sockets_.size());
  }

  Io Receive(IncomingFrame& frame) override {
    std::byte* const joined = incoming_.get() + kPaddedHeader;
    const std::span header(joined - HeaderBytes(frame.bytes), joined);
    const std::size_t bytes = header.size() + frame.bytes;
    const std::size_t done = received_.of_frame;
    const bool joins = frame.lend || frame.bytes <= kLongestJoined;
    frame.payload = frame.lend ? joined : frame.destination;
    ssize_t count = 0;
    if (joins) {
      count = recv(SocketAt(received_), header.data() + done, bytes - done, 0);
    } else {
      std::array<iovec, 2> parts = Remainder(header, {frame.payload, frame.bytes}, done);
      msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      count = recvmsg(SocketAt(received_), &message, 0);
    }
    const Io io = received_.Advance(count, bytes, sockets_.size());
    // A peer in another call may never send as much as is due, so compare as soon as possible.
    if (io != Io::kDone && received_.of_frame < FrameHeader::kBytes) return io;
    std::memcpy(frame.arrived.data(), header.data(), FrameHeader::kBytes);
    if (frame.arrived != frame.due) return Io::kMismatch;
    if (io == Io::kDone && joins && !frame.lend)
      std::copy_n(joined, frame.bytes, frame.destination);
    return io;
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& fds) override {
    if (sending) fds.push_back({.fd = SocketAt(sent_), .events = POLLOUT});
    if (receiving) fds.push_back({.fd = SocketAt(received_), .events = POLLIN});
  }

 private:
  int SocketAt(const Cursor& cursor) const { return sockets_[cursor.connection].get(); }

  static std::size_t HeaderBytes(std::size_t payload_bytes) {
    return payload_bytes > kLongestUnpadded ? kPaddedHeader : FrameHeader::kBytes;
  }

  std::vector<UniqueFd> sockets_;
  std::vector<std::byte> outgoing_;
  AlignedBytes incoming_;
  Cursor sent_;
  Cursor received_;
};

}  // namespace

std::unique_ptr<Link> NewTcpLink(std::vector<UniqueFd> sockets) {
  return std::make_unique<TcpLink>(std::move(sockets));
}

}  // namespace muster
