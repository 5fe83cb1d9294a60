#include "collective/diagnosis/close_reason.h"

#include <sys/socket.h>

#include "base/text.h"
#include "net/byte_order.h"

namespace muster {
namespace {

// Offsets.
constexpr std::size_t kCode = 1;
constexpr std::size_t kCauseBytes = 2;
constexpr std::size_t kBlamed = 4;
constexpr std::size_t kNextCall = 8;
constexpr std::size_t kCause = 16;

}  // namespace

void SendCloseReason(int socket, const CloseReason& close_reason) {
  std::array<std::byte, CloseReason::kLongest> bytes = {CloseReason::kFirstByte};
  const std::size_t length =
      close_reason.cause.copy(reinterpret_cast<char*>(&bytes[kCause]), kMaxReasonBytes);
  bytes[kCode] = static_cast<std::byte>(close_reason.code);
  StoreLittleEndian(&bytes[kCauseBytes], static_cast<std::uint16_t>(length));
  StoreLittleEndian(&bytes[kBlamed], static_cast<std::uint32_t>(close_reason.blamed));
  StoreLittleEndian(&bytes[kNextCall], close_reason.next_call);
  send(socket, bytes.data(), kCause + length, MSG_NOSIGNAL);
  shutdown(socket, SHUT_WR);
}

ParsedCloseReason ParseCloseReason(std::span<const std::byte> bytes) {
  if (bytes.size() < kCause) return {};
  const std::size_t length = LoadLittleEndian<std::uint16_t>(&bytes[kCauseBytes]);
  const auto blamed = LoadLittleEndian<std::uint32_t>(&bytes[kBlamed]);
  const auto code = static_cast<absl::StatusCode>(bytes[kCode]);
  if (length > kMaxReasonBytes || blamed >= kMaxRanks ||
      code > absl::StatusCode::kUnauthenticated) {
    return {.malformed = true};
  }
  if (bytes.size() < kCause + length) return {};
  const auto* cause = reinterpret_cast<const char*>(bytes.data()) + kCause;
  return {.close_reason =
              CloseReason{.next_call = LoadLittleEndian<std::uint64_t>(&bytes[kNextCall]),
                          .code = code,
                          .blamed = static_cast<int>(blamed),
                          .cause = Printable({cause, length})}};
}

}  // namespace muster
