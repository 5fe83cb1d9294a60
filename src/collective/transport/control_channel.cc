#include "collective/transport/control_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "net/byte_order.h"
#include "net/socket.h"

namespace muster {
namespace {

// A message's first byte, unless it is a close reason.
constexpr std::byte kWake{0};
constexpr std::byte kPing{1};
constexpr std::byte kPeerProgress{4};
constexpr std::byte kBlameRequest{5};

// Offsets in a progress report.
constexpr std::size_t kCall = 1;
constexpr std::size_t kCollectives = kCall + FrameHeader::kBytes;
constexpr std::size_t kSends = kCollectives + 8;
constexpr std::size_t kReceives = kSends + 8;
constexpr std::size_t kPeerProgressBytes = kReceives + 8;

constexpr std::size_t kBlameRequestBytes = 9;

}  // namespace

void ControlChannel::Write(std::span<const std::byte> message) const {
  send(fd(), message.data(), message.size(), MSG_NOSIGNAL);
}

void ControlChannel::Wake() const { Write({&kWake, 1}); }

void ControlChannel::Ping() {
  asked_ = answered_ = false;
  ping_queued_ = std::exchange(ping_out_, true);
  if (!ping_queued_) Write({&kPing, 1});
}

void ControlChannel::Answer(const PeerProgress& own) const {
  std::array<std::byte, kPeerProgressBytes> bytes = {kPeerProgress};
  std::memcpy(&bytes[kCall], FrameHeader(own.call, 0).data(), FrameHeader::kBytes);
  StoreLittleEndian(&bytes[kCollectives], own.collectives);
  StoreLittleEndian(&bytes[kSends], own.sends);
  StoreLittleEndian(&bytes[kReceives], own.receives);
  Write(bytes);
}

void ControlChannel::RequestBlame(absl::Duration timeout) const {
  std::array<std::byte, kBlameRequestBytes> bytes = {kBlameRequest};
  StoreLittleEndian(&bytes[1], static_cast<std::uint64_t>(absl::ToInt64Microseconds(timeout)));
  Write(bytes);
}

void ControlChannel::Read(const PeerProgress& own) {
  const ssize_t count = recv(fd(), &unread_[filled_], unread_.size() - filled_, 0);
  if (count <= 0) {
    ended_ = ended_ || count == 0 || !ShouldRetry(errno);
    return;
  }
  heard_ = true;
  std::span<const std::byte> rest(unread_.data(), filled_ + static_cast<std::size_t>(count));
  while (!rest.empty() && !ended_) {
    const std::size_t length = Parse(rest, own);
    if (length == 0) break;
    rest = rest.subspan(length);
  }
  filled_ = ended_ ? 0 : rest.size();
  std::memmove(unread_.data(), rest.data(), filled_);
}

std::size_t ControlChannel::Parse(std::span<const std::byte> bytes, const PeerProgress& own) {
  const std::byte kind = bytes.front();
  if (kind == CloseReason::kFirstByte) {
    ParsedCloseReason parsed = ParseCloseReason(bytes);
    close_reason_ = std::move(parsed.close_reason);
    ended_ = parsed.malformed || close_reason_;
    return 0;
  }
  if (kind == kPeerProgress) return ParsePeerProgress(bytes);
  if (kind == kBlameRequest) {
    if (bytes.size() < kBlameRequestBytes) return 0;
    const auto microseconds = LoadLittleEndian<std::uint64_t>(&bytes[1]);
    blame_request_ = absl::Microseconds(static_cast<std::int64_t>(microseconds & INT64_MAX));
    return kBlameRequestBytes;
  }
  if (kind == kPing) {
    asked_ = true;
    Answer(own);
  }
  ended_ = kind != kWake && kind != kPing;
  return 1;
}

std::size_t ControlChannel::ParsePeerProgress(std::span<const std::byte> bytes) {
  if (bytes.size() < kPeerProgressBytes) return 0;
  FrameHeader header;
  std::memcpy(header.data(), &bytes[kCall], FrameHeader::kBytes);
  ended_ = !header.plausible();
  if (ended_) return 0;
  peer_progress_ = {.call = header.call(),
                    .collectives = LoadLittleEndian<std::uint64_t>(&bytes[kCollectives]),
                    .sends = LoadLittleEndian<std::uint64_t>(&bytes[kSends]),
                    .receives = LoadLittleEndian<std::uint64_t>(&bytes[kReceives])};
  ping_out_ = false;
  answered_ = true;
  if (ping_queued_) Ping();
  return kPeerProgressBytes;
}

}  // namespace muster
