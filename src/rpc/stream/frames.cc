#include "rpc/stream/frames.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <zlib.h>

#include "base/huge_pages.h"
#include "base/status.h"
#include "base/text.h"
#include "net/byte_order.h"
#include "net/socket.h"

namespace muster {
namespace {

constexpr std::size_t kLengthOffset = 1;
constexpr std::size_t kSizeOffset = 5;

constexpr std::size_t kReadAheadBytes = std::size_t{16} << 10U;
// A string's bytes are zeroed before they are received, and so many are then still in the cache.
constexpr std::size_t kLongestReceive = std::size_t{256} << 10U;

// A body gets this much memory on its header's word. Beyond it, memory follows what has come.
constexpr std::size_t kFirstRoom = std::size_t{4} << 20U;
constexpr std::size_t kGrowth = 8;

constexpr std::size_t kLargestCopy = 4096;
constexpr std::size_t kLongestFlush = kPackedBytes / 2;
constexpr std::size_t kSmallestBulk = std::size_t{64} << 10U;

absl::Status Malformed() { return absl::InvalidArgumentError("a frame is malformed"); }

absl::string_view TakeFront(absl::string_view& bytes, std::size_t most) {
  const absl::string_view front = bytes.substr(0, most);
  bytes.remove_prefix(front.size());
  return front;
}

void AppendHeader(std::string& to, FrameKind kind, std::size_t length, std::size_t size) {
  std::array<std::byte, kFrameHeaderBytes> header = {static_cast<std::byte>(kind)};
  StoreLittleEndian(&header[kLengthOffset], static_cast<std::uint32_t>(length));
  StoreLittleEndian(&header[kSizeOffset], static_cast<std::uint32_t>(size));
  to.append(reinterpret_cast<const char*>(header.data()), header.size());
}

// Assigning an empty string would keep the memory.
void Free(std::string& text) { std::string().swap(text); }

}  // namespace

Opening Opening::Parse(absl::string_view body) {
  std::vector<std::string> fields = absl::StrSplit(body, absl::MaxSplits('\n', 3));
  fields.resize(4);
  return {std::move(fields[0]), std::move(fields[1]), std::move(fields[2]), std::move(fields[3])};
}

absl::Cord Opening::Serialize() const {
  return absl::Cord(absl::StrCat(release, "\n", method, "\n", key, "\n", job));
}

absl::StatusOr<FrameReader::Progress> FrameReader::Read(Connection& connection, std::size_t most) {
  if (!ahead_.empty()) {
    absl::string_view bytes = absl::string_view(ahead_).substr(ahead_read_);
    absl::StatusOr<Progress> progress = Parse(bytes, most);
    ahead_read_ = bytes.empty() ? 0 : ahead_.size() - bytes.size();
    if (bytes.empty()) Free(ahead_);
    return progress;
  }
  if (kind_ != FrameKind::kPacked && payload_left_ >= kReadAheadBytes) {
    const Connection::Moved moved =
        connection.Receive(Room(std::min(payload_left_, kLongestReceive)));
    if (moved.value_or(0) == 0) return moved ? Progress::kNone : Progress::kClosed;
    filled_ += *moved;
    payload_left_ -= *moved;
    return AfterPayloadBytes();
  }
  std::array<char, kReadAheadBytes> buffer;
  const Connection::Moved moved = connection.Receive(std::as_writable_bytes(std::span(buffer)));
  if (moved.value_or(0) == 0) return moved ? Progress::kNone : Progress::kClosed;
  absl::string_view bytes(buffer.data(), *moved);
  absl::StatusOr<Progress> progress = Parse(bytes, most);
  ahead_.assign(bytes.data(), bytes.size());
  return progress;
}

bool FrameReader::has_more(const Connection& connection) const {
  return !ahead_.empty() || connection.Watch(POLLIN).fd != connection.fd();
}

std::string FrameReader::TakeBody() {
  filled_ = 0;
  return std::exchange(body_, {});
}

// Takes the bytes of at most one frame off the front.
absl::StatusOr<FrameReader::Progress> FrameReader::Parse(absl::string_view& bytes,
                                                         std::size_t most) {
  const absl::string_view preface = TakeFront(bytes, kStreamPreface.size() - preface_read_);
  if (preface != kStreamPreface.substr(preface_read_, preface.size())) {
    return absl::UnimplementedError("it does not speak Muster's protocol");
  }
  preface_read_ += preface.size();

  if (header_read_ < header_.size()) {
    const absl::string_view header = TakeFront(bytes, header_.size() - header_read_);
    std::memcpy(&header_[header_read_], header.data(), header.size());
    header_read_ += header.size();
    if (header_read_ < header_.size()) return Progress::kNone;
    MUSTER_RETURN_IF_ERROR(ParseHeader(most));
  }

  const absl::string_view payload = TakeFront(bytes, payload_left_);
  payload_left_ -= payload.size();
  if (kind_ == FrameKind::kPacked) {
    packed_.append(payload.data(), payload.size());
  } else {
    std::memcpy(Room(payload.size()).data(), payload.data(), payload.size());
    filled_ += payload.size();
  }
  return AfterPayloadBytes();
}

absl::Status FrameReader::ParseHeader(std::size_t most) {
  const auto kind = static_cast<FrameKind>(header_[0]);
  const std::size_t length = LoadLittleEndian<std::uint32_t>(&header_[kLengthOffset]);
  const std::size_t size = LoadLittleEndian<std::uint32_t>(&header_[kSizeOffset]);
  if (kind < FrameKind::kOpen || kind > FrameKind::kEnd) return Malformed();
  if (size > most) {
    return absl::ResourceExhaustedError("a message is over the limit of " + HumanBytes(most));
  }
  const bool fits = kind == FrameKind::kPacked
                        ? size > 0 && length <= compressBound(std::min(size, kPackedBytes))
                        : length == size;
  if (!fits || (filled_ > 0 && (kind != kind_ || size != size_))) return Malformed();
  kind_ = kind;
  payload_left_ = length;
  size_ = size;
  return absl::OkStatus();
}

absl::StatusOr<FrameReader::Progress> FrameReader::AfterPayloadBytes() {
  if (payload_left_ > 0) return Progress::kPartial;
  header_read_ = 0;
  if (kind_ != FrameKind::kPacked) return Progress::kWhole;

  const std::span<std::byte> room = Room(std::min(size_ - filled_, kPackedBytes));
  uLongf made = room.size();
  uLong used = packed_.size();
  if (uncompress2(reinterpret_cast<Bytef*>(room.data()), &made,
                  reinterpret_cast<const Bytef*>(packed_.data()), &used) != Z_OK ||
      made != room.size() || used != packed_.size()) {
    return absl::InvalidArgumentError("a message's compression is damaged");
  }
  Free(packed_);
  filled_ += made;
  return filled_ == size_ ? Progress::kWhole : Progress::kPartial;
}

// For the body's next bytes.
std::span<std::byte> FrameReader::Room(std::size_t bytes) {
  const std::size_t needed = filled_ + bytes;
  if (needed > body_.capacity()) {
    std::size_t capacity = size_;
    while (capacity > kFirstRoom && capacity / kGrowth >= needed) capacity /= kGrowth;
    std::string larger = StringWithRoomFor(capacity);
    larger.append(body_, 0, filled_);
    body_.swap(larger);
  }
  if (needed > body_.size()) body_.resize(needed);
  return std::as_writable_bytes(std::span(body_)).subspan(filled_, bytes);
}

void FrameWriter::Add(FrameKind kind, absl::Cord body) {
  Unsent& frame = unsent_.emplace_back();
  const std::size_t size = body.size();
  const bool copies = kind != FrameKind::kPacked && size <= kLargestCopy;
  frame.head.reserve(kFrameHeaderBytes + (copies ? size : 0));
  if (!std::exchange(greeted_, true))
    frame.head.append(kStreamPreface.data(), kStreamPreface.size());
  if (kind == FrameKind::kPacked && size > 0) {
    frame.packed_size = size;
  } else {
    AppendHeader(frame.head, kind == FrameKind::kPacked ? FrameKind::kMessage : kind, size, size);
  }
  if (copies) {
    for (const absl::string_view run : body.Chunks()) frame.head.append(run.data(), run.size());
  } else {
    frame.rest = std::move(body);
  }
  bytes_ += frame.head.size() + frame.rest.size();
}

void FrameWriter::Flush(Connection& connection) {
  if (bytes_ >= kSmallestBulk && !std::exchange(tuned_, true)) TuneForBulk(connection.fd());
  const std::size_t at_first = bytes_;
  while (!unsent_.empty() && bytes_ + kLongestFlush > at_first) {
    if (unsent_.front().head.empty() && unsent_.front().packed_size > 0) PackNext(unsent_.front());

    std::array<iovec, 64> parts;
    std::size_t count = 0;
    const auto add = [&](absl::string_view run) {
      // NOLINTNEXTLINE(*-const-cast): iovec serves both directions.
      if (!run.empty()) parts[count++] = {const_cast<char*>(run.data()), run.size()};
      return count < parts.size();
    };
    for (const Unsent& frame : unsent_) {
      if (!add(frame.head) || frame.packed_size > 0) break;
      if (!std::all_of(frame.rest.chunk_begin(), frame.rest.chunk_end(), add)) break;
    }

    const Connection::Moved sent =
        count == 1 ? connection.Send(std::span(static_cast<const std::byte*>(parts[0].iov_base),
                                               parts[0].iov_len))
                   : connection.Send(std::span(parts).first(count));
    if (sent == 0) return;
    if (!sent) {
      connection.StopSending();  // Nothing may follow the gap.
      unsent_.clear();
      bytes_ = 0;
      return;
    }
    Drop(*sent);
  }
}

void FrameWriter::PackNext(Unsent& frame) {
  const std::string plain(frame.rest.Subcord(0, kPackedBytes));
  frame.rest.RemovePrefix(plain.size());
  uLongf length = compressBound(plain.size());
  std::string packed(length, '\0');
  // It fails only for want of memory, and the peer then refuses the zeros.
  compress2(reinterpret_cast<Bytef*>(packed.data()), &length,
            reinterpret_cast<const Bytef*>(plain.data()), plain.size(), Z_BEST_SPEED);
  AppendHeader(frame.head, FrameKind::kPacked, length, frame.packed_size);
  frame.head.append(packed, 0, length);
  bytes_ = bytes_ + frame.head.size() - plain.size();
}

void FrameWriter::Drop(std::size_t sent) {
  bytes_ -= sent;
  while (sent > 0) {
    Unsent& frame = unsent_.front();
    const std::size_t of_head = std::min(sent, frame.head.size());
    const std::size_t of_rest = std::min(sent - of_head, frame.rest.size());
    sent -= of_head + of_rest;
    if (of_head == frame.head.size() && of_rest == frame.rest.size()) {
      unsent_.pop_front();
    } else {
      frame.head.erase(0, of_head);
      frame.rest.RemovePrefix(of_rest);
    }
  }
}

}  // namespace muster
