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

void SendFarewell(int socket, const Farewell& farewell) {
  std::array<std::byte, Farewell::kLongest> bytes = {Farewell::kFirstByte};
  const std::size_t length =
      farewell.cause.copy(reinterpret_cast<char*>(&bytes[kCause]), kMaxReasonBytes);
  bytes[kCode] = static_cast<std::byte>(farewell.code);
  StoreLittleEndian(&bytes[kCauseBytes], static_cast<std::uint16_t>(length));
  StoreLittleEndian(&bytes[kBlamed], static_cast<std::uint32_t>(farewell.blamed));
  StoreLittleEndian(&bytes[kNextCall], farewell.next_call);
  send(socket, bytes.data(), kCause + length, MSG_NOSIGNAL);
  shutdown(socket, SHUT_WR);
}

ParsedFarewell ParseFarewell(std::span<const std::byte> bytes) {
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
  return {.farewell = Farewell{.next_call = LoadLittleEndian<std::uint64_t>(&bytes[kNextCall]),
                               .code = code,
                               .blamed = static_cast<int>(blamed),
                               .cause = Printable({cause, length})}};
}

}  // namespace muster
