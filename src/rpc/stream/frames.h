#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>

#include "net/connection.h"

// The bytes of a stream between a coordinator and one of Muster's own clients. Each end sends the
// preface, and then frames. A frame has a kind in one byte, the length of its payload in four, the
// size of its body in four, and the payload. That is the body itself, unless the kind is kPacked.
namespace muster {

// A server of HTTP answers it at once, and so shows that it is no coordinator.
inline constexpr absl::string_view kStreamPreface = "MUSTER\r\n\r\n";
inline constexpr const char* kStreamAlpn = "muster";  // What a client offers inside TLS.

// The preface, kOpen's first line and kOtherRelease never change, so that any two releases can name
// each other.
enum class FrameKind : std::uint8_t {
  kOpen = 1,          // The client's first frame: an Opening.
  kOtherRelease = 2,  // The server's only frame, if the client's release is not this one, its own.
  kMessage = 3,
  kPacked = 4,  // The next kPackedBytes of a message, or its rest, in zlib's format.
  kEnd = 5,     // The server's last frame: a status code in one byte, and its text.
};

inline constexpr std::size_t kFrameHeaderBytes = 9;
inline constexpr std::size_t kPackedBytes = std::size_t{1} << 20U;

// These fields travel in this order, with a line feed between them.
struct Opening {
  static constexpr std::size_t kMaxBytes = 8192;

  static Opening Parse(absl::string_view body);  // What is missing is empty.
  absl::Cord Serialize() const;

  std::string release;
  std::string method;
  std::string key;  // The token's kTlsCallKey, or without TLS its kPlainCallKey, in hexadecimal.
  std::string job;
};

// Takes frames off a connection. It holds no memory between them, and a large body goes from the
// kernel straight into its string.
class FrameReader {
 public:
  enum class Progress : std::uint8_t { kNone, kPartial, kWhole, kClosed };

  // Never blocks, and receives at most once. After kWhole, call TakeBody(). An error is final.
  //   Unimplemented: the peer speaks another protocol.
  //   ResourceExhausted: a body would be over `most` bytes.
  //   InvalidArgument: a frame is malformed.
  absl::StatusOr<Progress> Read(Connection& connection, std::size_t most);

  // Whether Read() has more to do, although the socket may not be readable.
  bool has_more(const Connection& connection) const;

  // These are of the body that is being read, after kPartial or kWhole. No kind is kPacked.
  FrameKind kind() const { return kind_ == FrameKind::kPacked ? FrameKind::kMessage : kind_; }
  std::size_t size() const { return size_; }
  absl::string_view start() const { return {body_.data(), filled_}; }
  std::string TakeBody();

 private:
  absl::StatusOr<Progress> Parse(absl::string_view& bytes, std::size_t most);
  absl::Status ParseHeader(std::size_t most);
  absl::StatusOr<Progress> AfterPayloadBytes();
  std::span<std::byte> Room(std::size_t bytes);

  std::size_t preface_read_ = 0;
  std::size_t header_read_ = 0;
  std::array<std::byte, kFrameHeaderBytes> header_ = {};
  FrameKind kind_ = FrameKind::kOpen;
  std::size_t payload_left_ = 0;
  std::string packed_;

  std::size_t size_ = 0;
  std::size_t filled_ = 0;
  std::string body_;

  std::string ahead_;  // What came with the last frame, and belongs to later ones.
  std::size_t ahead_read_ = 0;
};

// The frames that a connection has yet to take. Large bodies are shared, and not copied.
class FrameWriter {
 public:
  // A message of the kind kPacked is compressed a piece at a time, as it is sent.
  void Add(FrameKind kind, absl::Cord body);

  // Never blocks, and leaves a long queue for later calls. If the connection has failed, it drops
  // all: whoever reads learns of that, once it has the peer's last frames.
  void Flush(Connection& connection);

  std::size_t frames() const { return unsent_.size(); }
  std::size_t bytes() const { return bytes_; }

 private:
  struct Unsent {
    std::string head;  // A header, and a payload that is small or packed.
    absl::Cord rest;
    std::size_t packed_size = 0;  // The whole body's, if `rest` has yet to be packed.
  };

  void PackNext(Unsent& frame);
  void Drop(std::size_t sent);

  std::list<Unsent> unsent_;
  std::size_t bytes_ = 0;
  bool greeted_ = false;
  bool tuned_ = false;
};

}  // namespace muster
