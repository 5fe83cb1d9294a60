#include "collective/transport/control_channel.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "collective/transport/file_passing.h"
#include "net/byte_order.h"
#include "net/socket.h"

namespace muster {
namespace {

// A message's first byte.
constexpr std::byte kWake{0};
constexpr std::byte kPing{1};
constexpr std::byte kHeartbeat{2};
constexpr std::byte kCloseReason{3};
constexpr std::byte kPeerProgress{4};
constexpr std::byte kBlameRequest{5};
constexpr std::byte kSetup{6};  // Then its length, in one byte.

// More than all the messages of connecting together.
constexpr std::size_t kMostSetupBytes = 64;

// Offsets in a close reason.
constexpr std::size_t kCode = 1;
constexpr std::size_t kCauseBytes = 2;
constexpr std::size_t kBlamed = 4;
constexpr std::size_t kNextCall = 8;
constexpr std::size_t kCause = 16;

// Offsets in a progress report.
constexpr std::size_t kCall = 1;
constexpr std::size_t kCollectives = kCall + FrameHeader::kBytes;
constexpr std::size_t kSends = kCollectives + 8;
constexpr std::size_t kReceives = kSends + 8;
constexpr std::size_t kPeerProgressBytes = kReceives + 8;

constexpr std::size_t kBlameRequestBytes = 9;

}  // namespace

void ControlChannel::Write(std::span<const std::byte> message) const {
  connection_.SendWhole(message);
}

void ControlChannel::Wake() const { Write({&kWake, 1}); }

// It needs no message of its own, as a wake-up that nobody needed does no harm.
bool ControlChannel::SendHeap(const UniqueFd& file) const {
  return passes_files_ && SendWithFile(fd(), {&kWake, 1}, file) == 1;
}

void ControlChannel::SendHeartbeat() const { Write({&kHeartbeat, 1}); }

void ControlChannel::SendSetup(std::span<const std::byte> message) const {
  std::array<std::byte, 2 + kMostSetupBytes> bytes = {kSetup,
                                                      static_cast<std::byte>(message.size())};
  std::ranges::copy(message, &bytes[2]);
  Write(std::span(bytes).first(2 + message.size()));
}

bool ControlChannel::TakeSetup(std::span<std::byte> message) {
  if (setup_.size() < message.size()) return false;
  std::copy_n(setup_.begin(), message.size(), message.begin());
  setup_.erase(setup_.begin(), setup_.begin() + std::ssize(message));
  return true;
}

void ControlChannel::Close(const CloseReason& close_reason) const {
  std::array<std::byte, kLongestMessage> bytes = {kCloseReason};
  const std::size_t length =
      close_reason.cause.copy(reinterpret_cast<char*>(&bytes[kCause]), kMaxReasonBytes);
  bytes[kCode] = static_cast<std::byte>(close_reason.code);
  StoreLittleEndian(&bytes[kCauseBytes], static_cast<std::uint16_t>(length));
  StoreLittleEndian(&bytes[kBlamed], static_cast<std::uint32_t>(close_reason.blamed));
  StoreLittleEndian(&bytes[kNextCall], close_reason.next_call);
  Write(std::span(bytes).first(kCause + length));
  connection_.StopSending();
}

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

Connection::Moved ControlChannel::Receive(std::span<std::byte> bytes) {
  if (!passes_files_) return connection_.Receive(bytes);
  const ssize_t count = ReceiveWithFile(fd(), bytes, heap_);
  if (count > 0) return static_cast<std::size_t>(count);
  return count < 0 && ShouldRetry(errno) ? Connection::Moved(0) : std::nullopt;
}

void ControlChannel::Read(const PeerProgress& own) {
  const Connection::Moved moved = Receive(std::span(unread_).subspan(filled_));
  ended_ |= !moved;
  if (moved.value_or(0) == 0) return;
  heard_ = true;
  std::span<const std::byte> rest(unread_.data(), filled_ + *moved);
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
  if (kind == kSetup) return ParseSetup(bytes);
  if (kind == kCloseReason) return ParseCloseReason(bytes);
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
  heartbeat_ |= kind == kHeartbeat;
  ended_ = kind > kHeartbeat;
  return 1;
}

std::size_t ControlChannel::ParseSetup(std::span<const std::byte> bytes) {
  if (bytes.size() < 2) return 0;
  const auto length = static_cast<std::size_t>(bytes[1]);
  ended_ = setup_.size() + length > kMostSetupBytes;
  if (ended_ || bytes.size() < 2 + length) return 0;
  const std::span<const std::byte> message = bytes.subspan(2, length);
  setup_.insert(setup_.end(), message.begin(), message.end());
  return 2 + length;
}

std::size_t ControlChannel::ParseCloseReason(std::span<const std::byte> bytes) {
  if (bytes.size() < kCause) return 0;
  const std::size_t length = LoadLittleEndian<std::uint16_t>(&bytes[kCauseBytes]);
  const auto blamed = LoadLittleEndian<std::uint32_t>(&bytes[kBlamed]);
  const auto code = static_cast<absl::StatusCode>(bytes[kCode]);
  ended_ =
      length > kMaxReasonBytes || blamed >= kMaxRanks || code > absl::StatusCode::kUnauthenticated;
  if (ended_ || bytes.size() < kCause + length) return 0;
  close_reason_ = {
      .next_call = LoadLittleEndian<std::uint64_t>(&bytes[kNextCall]),
      .code = code,
      .blamed = static_cast<int>(blamed),
      .cause = Printable({reinterpret_cast<const char*>(bytes.data()) + kCause, length})};
  ended_ = true;
  return 0;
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
