// The frames of a stream between a coordinator and a client.
//
// The first piece's option is the limit, in units of 64 bytes. If its kind is odd, each later piece
// is a frame that the test writes. Otherwise they are the bytes that arrive, a piece at a time.

#include "rpc/stream/frames.h"

#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/wait.h"
#include "fuzz/target.h"

namespace muster::fuzz {
namespace {

using Frames = std::vector<std::pair<FrameKind, std::string>>;

constexpr std::size_t kLimitUnit = 64;

FrameKind KindOf(const Piece& piece) {
  return static_cast<FrameKind>(1 + (piece.kind % static_cast<int>(FrameKind::kEnd)));
}

std::string Written(std::span<const Piece> frames) {
  SocketPair sockets;
  Connection connection(std::move(sockets.near));
  FrameWriter writer;
  for (const Piece& piece : frames) writer.Add(KindOf(piece), absl::Cord(piece.body));
  std::string bytes;
  while (writer.frames() > 0) {
    writer.Flush(connection);
    bytes += Drain(sockets.far.get());
  }
  Require(writer.bytes() == 0, "the unsent bytes are miscounted");
  return bytes;
}

absl::Status Read(std::span<const Piece> arrivals, std::size_t most, Frames& frames) {
  SocketPair sockets;
  Connection connection(std::move(sockets.near));
  FrameReader reader;
  for (const Piece& piece : arrivals) {
    Send(sockets.far.get(), piece.body);
    while (reader.has_more(connection) || IsReady(connection.Watch(POLLIN))) {
      MUSTER_ASSIGN_OR_RETURN(const auto progress, reader.Read(connection, most));
      if (progress != FrameReader::Progress::kWhole) continue;
      const std::string& body = frames.emplace_back(reader.kind(), reader.TakeBody()).second;
      Require(body.size() == reader.size() && body.size() <= most, "a body has the wrong size");
      const absl::Cord again = Opening::Parse(body).Serialize();
      Require(again.StartsWith(body), "an opening changed when it was sent again");
    }
  }
  return absl::OkStatus();
}

bool Run(const Input& input) {
  const std::size_t most = kLimitUnit * input.front().option;
  const std::span<const Piece> pieces = std::span(input).subspan(1);
  Frames frames;
  if (input.front().kind % 2 == 0) {
    const absl::Status status = Read(pieces, most, frames);
    RequirePrintable(status);
    Piece joined;
    for (const Piece& piece : pieces) joined.body += piece.body;
    Frames at_once;
    Require(Read({&joined, 1}, most, at_once) == status && at_once == frames,
            "it matters how the bytes arrive");
    return status.ok();
  }
  Frames expected;
  for (const Piece& piece : pieces) {
    if (piece.body.size() > most) break;
    const FrameKind kind = KindOf(piece);
    expected.emplace_back(kind == FrameKind::kPacked ? FrameKind::kMessage : kind, piece.body);
  }
  const Piece written = {.body = Written(pieces)};
  const absl::Status status = Read({&written, 1}, most, frames);
  Require(frames == expected &&
              (expected.size() == pieces.size() ? status.ok() : absl::IsResourceExhausted(status)),
          "well-made frames were not judged by their sizes alone");
  return status.ok();
}

std::vector<Input> Seeds() {
  constexpr std::uint8_t kLimit = 16;
  const Input frames = {{1, kLimit},
                        {0, 0, std::string(Opening{"1.0.0", "method", "key", "job"}.Serialize())},
                        {2, 0, "a message"},
                        {2, 0, ""},
                        {3, 0, std::string(kLimit * kLimitUnit, 'a')},
                        {4, 0,
                         "\x0a"
                         "why"}};
  const std::string bytes = Written(std::span(frames).subspan(1));
  return {frames, {{0, kLimit}, {.body = bytes.substr(0, 12)}, {.body = bytes.substr(12)}}};
}

}  // namespace

Target FramesTarget() { return {"frames", Seeds, Run}; }

}  // namespace muster::fuzz
