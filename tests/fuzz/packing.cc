// A gRPC message as a server gets it: plain, in gzip or in deflate.
//
// The first piece's option is the limit, in units of 64 bytes, and its kind says how the test packs
// the message, if at all. Each piece's body is one slice of the message.

#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>
#define ZLIB_CONST
#include <zlib.h>

#include "fuzz/target.h"
#include "rpc/grpc/compression.h"

namespace muster::fuzz {
namespace {

enum Packing : std::uint8_t { kAsItIs, kGzip, kDeflate, kPackings };

constexpr std::size_t kLimitUnit = 64;
constexpr int kGzipWindow = 16 + MAX_WBITS;

z_stream StreamBetween(const std::string& from, std::string& to) {
  return {.next_in = reinterpret_cast<const Bytef*>(from.data()),
          .avail_in = static_cast<uInt>(from.size()),
          .next_out = reinterpret_cast<Bytef*>(to.data()),
          .avail_out = static_cast<uInt>(to.size())};
}

std::string Pack(const std::string& plain, Packing packing) {
  std::string packed(2 * plain.size() + 64, '\0');
  z_stream stream = StreamBetween(plain, packed);
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, packing == kGzip ? kGzipWindow : MAX_WBITS, 1,
               Z_DEFAULT_STRATEGY);
  Require(deflate(&stream, Z_FINISH) == Z_STREAM_END, "the test cannot pack its message");
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

// Whether zlib, in one call, makes exactly `plain` of all of `packed`.
bool UnpacksTo(const std::string& packed, const std::string& plain) {
  std::string unpacked(plain.size(), '\0');
  z_stream stream = StreamBetween(packed, unpacked);
  inflateInit2(&stream, absl::StartsWith(packed, "\x1f") ? kGzipWindow : MAX_WBITS);
  const bool whole = inflate(&stream, Z_FINISH) == Z_STREAM_END;
  inflateEnd(&stream);
  return whole && stream.avail_in == 0 && stream.avail_out == 0 && unpacked == plain;
}

absl::StatusOr<std::string> Take(const std::vector<grpc::Slice>& slices, std::size_t most) {
  grpc::ByteBuffer buffer(slices.data(), slices.size());
  absl::StatusOr<std::string> taken = TakeMessage(buffer, most);
  Require(buffer.Length() == 0, "the buffer was kept");
  Require(!taken.ok() || taken->size() <= most, "a message over the limit was taken");
  RequirePrintable(taken.status());
  return taken;
}

bool Run(const Input& input) {
  const std::size_t most = kLimitUnit * input.front().option;
  const auto packing = static_cast<Packing>(input.front().kind % kPackings);
  std::string message;
  std::vector<grpc::Slice> slices;
  for (const Piece& piece : input) {
    message += piece.body;
    slices.emplace_back(piece.body);
  }
  if (packing == kAsItIs) {
    const absl::StatusOr<std::string> taken = Take(slices, most);
    Require(!taken.ok() || *taken == message || UnpacksTo(message, *taken),
            "a message was changed");
    return taken.ok();
  }
  const std::string packed = Pack(message, packing);
  const absl::StatusOr<std::string> taken = Take({grpc::Slice(packed)}, most);
  const bool fits = message.size() <= most && packed.size() <= most;
  Require(fits ? taken.ok() && *taken == message : absl::IsResourceExhausted(taken.status()),
          "a well-packed message was not judged by its size alone");
  return taken.ok();
}

std::vector<Input> Seeds() {
  constexpr std::uint8_t kLimit = 16;
  const std::string at_the_limit(kLimit * kLimitUnit, 'a');
  std::vector<Input> seeds = {{{kAsItIs, kLimit, "\x0a\x03key"}}};
  for (const Packing packing : {kGzip, kDeflate}) {
    for (const std::string& plain : {std::string(), std::string("\x0a\x03key"), at_the_limit}) {
      const std::string packed = Pack(plain, packing);
      seeds.push_back({{packing, kLimit, plain}});
      seeds.push_back({{kAsItIs, kLimit, packed.substr(0, 1)}, {.body = packed.substr(1)}});
    }
  }
  return seeds;
}

}  // namespace

Target PackingTarget() { return {"packing", Seeds, Run}; }

}  // namespace muster::fuzz
