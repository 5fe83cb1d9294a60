#include "wire/compression.h"

#include <cstdint>

#include <absl/strings/match.h>
#include <grpcpp/server_builder.h>
#define ZLIB_CONST
#include <zlib.h>

#include "base/text.h"
#include "net/byte_order.h"

namespace muster {

void LeaveMessagesPacked(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

bool IsGzipped(absl::string_view message) { return absl::StartsWith(message, "\x1f\x8b"); }

absl::StatusOr<std::string> Gunzip(absl::string_view packed, std::size_t most) {
  constexpr std::size_t kBestRatio = 1032;  // Of the deflate format.
  constexpr int kGzipOnly = 16 + MAX_WBITS;
  const auto damaged = [] { return absl::InvalidArgumentError("a message's gzip is damaged"); };

  // The last four bytes announce the size, and no more than that is unpacked.
  if (packed.size() < sizeof(std::uint32_t)) return damaged();
  const auto size = LoadLittleEndian<std::uint32_t>(
      reinterpret_cast<const std::byte*>(&packed[packed.size() - sizeof(std::uint32_t)]));
  if (size > most) return MessageTooLarge(most);
  if (size > kBestRatio * packed.size()) return damaged();

  std::string message(size, '\0');
  z_stream stream = {.next_in = reinterpret_cast<const Bytef*>(packed.data()),
                     .avail_in = static_cast<uInt>(packed.size()),
                     .next_out = reinterpret_cast<Bytef*>(message.data()),
                     .avail_out = size};
  if (inflateInit2(&stream, kGzipOnly) != Z_OK) {
    return absl::ResourceExhaustedError("there is no memory to unpack a message");
  }
  const bool whole = inflate(&stream, Z_FINISH) == Z_STREAM_END && stream.avail_in == 0;
  inflateEnd(&stream);
  if (!whole) return damaged();
  return message;
}

absl::Status MessageTooLarge(std::size_t most) {
  return absl::ResourceExhaustedError("a message is over the limit of " + HumanBytes(most));
}

}  // namespace muster
