#include "collective/transport/tcp_link.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "collective/kernels/aligned_bytes.h"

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

  Io Advance(Connection::Moved moved, std::size_t frame_bytes, std::size_t connections) {
    if (!moved) return Io::kClosed;
    if (*moved == 0) return Io::kBlocked;
    of_frame += *moved;
    if (of_frame < frame_bytes) return Io::kPartial;
    of_turn += std::exchange(of_frame, 0);
    if (of_turn >= kTurnBytes) *this = {.connection = (connection + 1) % connections};
    return Io::kDone;
  }
};

class TcpLink final : public Link {
 public:
  TcpLink(std::vector<Connection> connections, KeepConnections keep)
      : connections_(std::move(connections)),
        keep_(std::move(keep)),
        outgoing_(kPaddedHeader + kLongestJoined),
        incoming_(AllocateAligned(kPaddedHeader + kLinkCapacity)) {
    for (Connection& connection : connections_) connection.TuneForBulk();
  }
  ~TcpLink() override {
    if (keep_) keep_(std::move(connections_));
  }

  Transport transport() const override { return Transport::kTcp; }
  std::size_t stride() const override {
    return connections_.size() == 1 ? kLongestFrame : kTurnBytes;
  }

  Io Send(const FrameHeader& label, std::span<const std::byte> payload) override {
    const std::span header(outgoing_.data(), HeaderBytes(payload.size()));
    const std::size_t bytes = header.size() + payload.size();
    const std::size_t done = sent_.of_frame;
    std::memcpy(header.data(), label.WithLength(payload.size()).data(), FrameHeader::kBytes);
    Connection::Moved moved;
    if (payload.size() <= kLongestJoined) {
      if (!payload.empty())
        std::memcpy(header.data() + header.size(), payload.data(), payload.size());
      moved = At(sent_).Send(std::span(header.data() + done, bytes - done));
    } else {
      std::array<iovec, 2> parts = Remainder(header, payload, done);
      parts[1].iov_len = std::min(parts[1].iov_len, kLongestWrite - parts[0].iov_len);
      moved = At(sent_).Send(parts);
    }
    return sent_.Advance(moved, bytes, connections_.size());
  }

  Io Receive(IncomingFrame& frame) override {
    std::byte* const joined = incoming_.get() + kPaddedHeader;
    const std::span header(joined - HeaderBytes(frame.bytes), joined);
    const std::size_t bytes = header.size() + frame.bytes;
    const std::size_t done = received_.of_frame;
    const bool joins = frame.lend || frame.bytes <= kLongestJoined;
    frame.payload = frame.lend ? joined : frame.destination;
    Connection::Moved moved;
    if (joins) {
      moved = At(received_).Receive(std::span(header.data() + done, bytes - done));
    } else {
      moved = At(received_).Receive(Remainder(header, {frame.payload, frame.bytes}, done));
    }
    if (!moved && At(received_).damaged()) return Io::kDamaged;
    const Io io = received_.Advance(moved, bytes, connections_.size());
    // A peer in another call may never send as much as is due, so compare as soon as possible.
    if (io != Io::kDone && received_.of_frame < FrameHeader::kBytes) return io;
    std::memcpy(frame.arrived.data(), header.data(), FrameHeader::kBytes);
    if (frame.arrived != frame.due) {
      keep_ = {};
      return Io::kMismatch;
    }
    if (io == Io::kDone && joins && !frame.lend)
      std::copy_n(joined, frame.bytes, frame.destination);
    return io;
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& fds) override {
    if (sending) fds.push_back(At(sent_).Watch(POLLOUT));
    if (receiving) fds.push_back(At(received_).Watch(POLLIN));
  }

 private:
  Connection& At(const Cursor& cursor) { return connections_[cursor.connection]; }

  static std::size_t HeaderBytes(std::size_t payload_bytes) {
    return payload_bytes > kLongestUnpadded ? kPaddedHeader : FrameHeader::kBytes;
  }

  std::vector<Connection> connections_;
  KeepConnections keep_;
  std::vector<std::byte> outgoing_;
  AlignedBytes incoming_;
  Cursor sent_;
  Cursor received_;
};

}  // namespace

std::unique_ptr<Link> NewTcpLink(std::vector<Connection> connections, KeepConnections keep) {
  return std::make_unique<TcpLink>(std::move(connections), std::move(keep));
}

}  // namespace muster
