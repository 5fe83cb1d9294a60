#include "collective/transport/setup_channel.h"

#include <sys/socket.h>

#include <array>

#include "net/handshake.h"
#include "net/socket.h"

namespace muster {
namespace {

// First bytes. A peer that has finished connecting may also have sent wake-ups and a ping,
// which like a heartbeat are single bytes below a close reason's.
constexpr std::byte kHeartbeat{2};
constexpr std::size_t kMessage = 128;  // Plus the length.

// Of heartbeats, hours' worth.
constexpr std::size_t kMostUnread = std::size_t{64} << 10;

std::byte FirstByteOf(std::span<const std::byte> message) {
  return static_cast<std::byte>(kMessage + message.size());
}

}  // namespace

void SetupChannel::Send(std::span<const std::byte> message) const {
  std::vector<std::byte> bytes(message.begin(), message.end());
  bytes.insert(bytes.begin(), FirstByteOf(message));
  SendWhole(fd(), bytes);
}

void SetupChannel::SendHeartbeat() const { SendWhole(fd(), {&kHeartbeat, 1}); }

SetupChannel::Progress SetupChannel::Receive(std::span<std::byte> message) {
  if (!in_message_) {
    std::byte first{};
    const ssize_t count = recv(fd(), &first, 1, MSG_PEEK);
    if (count < 0 && ShouldRetry(errno)) return Progress::kNone;
    if (count <= 0 || (first != kHeartbeat && first != FirstByteOf(message)))
      return Progress::kEnded;
    recv(fd(), &first, 1, 0);
    if (first == kHeartbeat) return Progress::kHeartbeat;
    in_message_ = true;
  }
  if (!ReceiveSome(fd(), message, filled_)) return Progress::kEnded;
  if (filled_ < message.size()) return Progress::kNone;
  in_message_ = false;
  filled_ = 0;
  return Progress::kWhole;
}

std::optional<CloseReason> SetupChannel::FindCloseReason() {
  if (in_message_) return std::nullopt;
  std::vector<std::byte> unread(kMostUnread);
  std::size_t filled = 0;
  ReceiveSome(fd(), unread, filled);
  for (std::size_t at = 0; at < filled;) {
    if (unread[at] == CloseReason::kFirstByte) {
      return ParseCloseReason(std::span(unread).subspan(at, filled - at)).close_reason;
    }
    const auto first = static_cast<std::size_t>(unread[at]);
    at += 1 + (first >= kMessage ? first - kMessage : 0);
  }
  return std::nullopt;
}

}  // namespace muster
