#include "rpc/grpc/compression.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/functional/function_ref.h>
#include <absl/strings/match.h>
#include <grpcpp/server_builder.h>
#define ZLIB_CONST
#include <zlib.h>

#include "base/huge_pages.h"
#include "base/status.h"
#include "base/text.h"
#include "net/byte_order.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {
namespace {

constexpr std::size_t kStartBytes = std::size_t{1} << 20U;

absl::Status TooLarge(std::size_t most) {
  return absl::ResourceExhaustedError("a message is over the limit of " + HumanBytes(most));
}

absl::Status Damaged() { return absl::InvalidArgumentError("a message's compression is damaged"); }

// No protobuf message begins so.
bool IsGzipped(absl::string_view message) { return absl::StartsWith(message, "\x1f\x8b"); }

// A zlib header, with its check. Only a message that began with a number in field 15 could have
// one, and none that a server takes does.
bool IsDeflated(absl::string_view message) {
  return message.size() >= 2 && message[0] == 0x78 &&
         (0x7800 + static_cast<std::uint8_t>(message[1])) % 31 == 0;
}

// Hands `take` the plain bytes, a run at a time, until it gives an error.
absl::Status Inflate(absl::string_view packed,
                     absl::FunctionRef<absl::Status(absl::string_view)> take) {
  constexpr int kEitherFormat = 32 + MAX_WBITS;
  z_stream stream = {.next_in = reinterpret_cast<const Bytef*>(packed.data()),
                     .avail_in = static_cast<uInt>(packed.size())};
  if (inflateInit2(&stream, kEitherFormat) != Z_OK) {
    return absl::ResourceExhaustedError("there is no memory to unpack a message");
  }
  const absl::Cleanup end = [&stream] { inflateEnd(&stream); };
  std::array<char, std::size_t{64} << 10U> run;
  int result = Z_OK;
  while (result == Z_OK) {
    stream.next_out = reinterpret_cast<Bytef*>(run.data());
    stream.avail_out = run.size();
    result = inflate(&stream, Z_NO_FLUSH);
    MUSTER_RETURN_IF_ERROR(take({run.data(), run.size() - stream.avail_out}));
  }
  return result == Z_STREAM_END && stream.avail_in == 0 ? absl::OkStatus() : Damaged();
}

// gzip's last four bytes announce it.
absl::StatusOr<std::size_t> SizeOfGzipped(absl::string_view packed, std::size_t most) {
  constexpr std::size_t kBestRatio = 1032;  // Of the format.
  if (packed.size() < sizeof(std::uint32_t)) return Damaged();
  const auto size = LoadLittleEndian<std::uint32_t>(
      reinterpret_cast<const std::byte*>(&packed[packed.size() - sizeof(std::uint32_t)]));
  if (size > most) return TooLarge(most);
  if (size > kBestRatio * packed.size()) return Damaged();
  return size;
}

// Only unpacking tells it.
absl::StatusOr<std::size_t> SizeOfDeflated(absl::string_view packed, std::size_t most) {
  std::size_t size = 0;
  MUSTER_RETURN_IF_ERROR(Inflate(packed, [&](absl::string_view run) {
    size += run.size();
    return size > most ? TooLarge(most) : absl::OkStatus();
  }));
  return size;
}

absl::Status CheckStart(const grpc::ByteBuffer& buffer, Screen screen) {
  std::vector<grpc::Slice> slices;
  if (screen == nullptr || buffer.Length() <= kStartBytes || !buffer.Dump(&slices).ok()) {
    return absl::OkStatus();
  }
  std::string start;
  for (const grpc::Slice& slice : slices) {
    start.append(reinterpret_cast<const char*>(slice.begin()),
                 std::min(slice.size(), kStartBytes - start.size()));
  }
  return IsGzipped(start) || IsDeflated(start) ? absl::OkStatus() : screen(start);
}

}  // namespace

void LeaveMessagesPacked(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
}

absl::StatusOr<std::string> TakeMessage(grpc::ByteBuffer& buffer, std::size_t most, Screen screen) {
  absl::Status refusal = buffer.Length() > most ? TooLarge(most) : CheckStart(buffer, screen);
  if (!refusal.ok()) {
    buffer.Clear();
    return refusal;
  }
  std::string sent = TakeBytes(buffer);
  if (!IsGzipped(sent) && !IsDeflated(sent)) return sent;
  MUSTER_ASSIGN_OR_RETURN(const std::size_t size,
                          IsGzipped(sent) ? SizeOfGzipped(sent, most) : SizeOfDeflated(sent, most));
  std::string plain = StringWithRoomFor(size);
  MUSTER_RETURN_IF_ERROR(Inflate(sent, [&](absl::string_view run) {
    if (run.size() > size - plain.size()) return Damaged();
    plain.append(run.data(), run.size());
    const bool due = screen != nullptr && plain.size() > kStartBytes;
    return due ? std::exchange(screen, nullptr)(plain) : absl::OkStatus();
  }));
  return plain;
}

}  // namespace muster
