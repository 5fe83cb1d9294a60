#include "coordinator/storage/journal.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/status.h"
#include "net/byte_order.h"
#include "rpc/codec/record_codec.h"

namespace muster {
namespace {

using store::Record;

constexpr Storage::Part kPart = Storage::Part::kJournal;
constexpr absl::string_view kHeader = "\1muster-store\n";
constexpr std::size_t kNumberBytes = sizeof(std::uint64_t);
constexpr std::size_t kFrameHeaderBytes = 3 * kNumberBytes;

void PutNumber(std::string& bytes, std::size_t at, std::uint64_t number) {
  StoreLittleEndian(reinterpret_cast<std::byte*>(&bytes[at]), number);
}

std::uint64_t NumberAt(absl::string_view bytes, std::size_t at) {
  return LoadLittleEndian<std::uint64_t>(reinterpret_cast<const std::byte*>(&bytes[at]));
}

// The seed keeps a frame that is only some value's content from passing for one of this journal.
std::uint64_t HeaderHash(const char* header, std::size_t offset) {
  return XXH3_64bits_withSeed(header, 2 * kNumberBytes, offset);
}

// `bytes` will be at `offset` of the journal.
void AddFrame(const std::vector<Record>& records, std::size_t offset, std::string& bytes) {
  const std::size_t start = bytes.size();
  bytes.resize(start + kFrameHeaderBytes);
  for (const Record& record : records) {
    const std::string content = SerializeRecord(record);
    bytes.resize(bytes.size() + kNumberBytes);
    PutNumber(bytes, bytes.size() - kNumberBytes, content.size());
    bytes += content;
  }
  const absl::string_view content = absl::string_view(bytes).substr(start + kFrameHeaderBytes);
  PutNumber(bytes, start, content.size());
  PutNumber(bytes, start + kNumberBytes, XXH3_64bits(content.data(), content.size()));
  PutNumber(bytes, start + 2 * kNumberBytes, HeaderHash(&bytes[start], offset + start));
}

// The content of the frame at `offset`, if it is whole.
std::optional<absl::string_view> FrameAt(absl::string_view bytes, std::size_t offset) {
  if (bytes.size() - offset < kFrameHeaderBytes) return std::nullopt;
  const std::uint64_t size = NumberAt(bytes, offset);
  if (size > bytes.size() - offset - kFrameHeaderBytes ||
      NumberAt(bytes, offset + 2 * kNumberBytes) != HeaderHash(&bytes[offset], offset)) {
    return std::nullopt;
  }
  const absl::string_view content = bytes.substr(offset + kFrameHeaderBytes, size);
  const bool intact = NumberAt(bytes, offset + kNumberBytes) == XXH3_64bits(content.data(), size);
  return intact ? std::optional(content) : std::nullopt;
}

absl::Status ReadRecords(absl::string_view content, absl::FunctionRef<void(const Record&)> apply) {
  while (!content.empty()) {
    if (content.size() < kNumberBytes || NumberAt(content, 0) > content.size() - kNumberBytes) {
      return absl::DataLossError("a record in it is cut short");
    }
    const absl::string_view bytes = content.substr(kNumberBytes, NumberAt(content, 0));
    MUSTER_ASSIGN_OR_RETURN(const Record record, store::ParseRecord(bytes));
    apply(record);
    content.remove_prefix(kNumberBytes + bytes.size());
  }
  return absl::OkStatus();
}

// Returns how many bytes at the end were left out.
absl::StatusOr<std::size_t> ReadFrames(absl::string_view bytes,
                                       absl::FunctionRef<void(const Record&)> apply) {
  if (bytes.empty() || !absl::StartsWith(bytes.substr(1), kHeader.substr(1))) {
    return absl::DataLossError("it is not a coordinator's store");
  }
  if (bytes[0] != kHeader[0]) {
    return absl::DataLossError(absl::StrFormat("it has format %d, and this release reads format %d",
                                               static_cast<unsigned char>(bytes[0]), kHeader[0]));
  }
  std::size_t offset = kHeader.size();
  while (const std::optional<absl::string_view> content = FrameAt(bytes, offset)) {
    MUSTER_RETURN_IF_ERROR(ReadRecords(*content, apply));
    offset += kFrameHeaderBytes + content->size();
  }
  bool damaged = offset == kHeader.size();
  for (std::size_t later = offset; later < bytes.size() && !damaged; ++later) {
    damaged = FrameAt(bytes, later).has_value();
  }
  if (damaged)
    return absl::DataLossError(absl::StrFormat("its checksum is wrong at byte %d", offset));
  return bytes.size() - offset;
}

}  // namespace

absl::Status Journal::Replay(absl::FunctionRef<void(const Record&)> apply) const {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, storage_->Read(kPart));
  if (!bytes) return absl::OkStatus();
  const absl::StatusOr<std::size_t> left_out = ReadFrames(*bytes, apply);
  if (!left_out.ok()) {
    return absl::DataLossError(absl::StrFormat(
        "cannot read %s: %s. If it is moved away, the coordinator starts with an empty store",
        storage_->NameOf(kPart), left_out.status().message()));
  }
  if (*left_out > 0) {
    LogWarning(absl::StrFormat("leaving out the last %d bytes of %s, whose writing was cut short",
                               *left_out, storage_->NameOf(kPart)));
  }
  return absl::OkStatus();
}

absl::Status Journal::Rewrite(const std::vector<Record>& snapshot) {
  std::string bytes(kHeader);
  AddFrame(snapshot, 0, bytes);
  snapshot_bytes_ = bytes_ = bytes.size();
  appends_ = 0;
  return storage_->Replace(kPart, bytes);
}

absl::Status Journal::Append(const std::vector<Record>& changes) {
  std::string bytes;
  AddFrame(changes, bytes_, bytes);
  bytes_ += bytes.size();
  ++appends_;
  return storage_->Append(kPart, bytes);
}

bool Journal::wants_rewrite() const {
  // In etcd each append is a key, which a new leader has to read.
  constexpr std::size_t kCostOfAppend = 1024;
  constexpr std::size_t kLeastGain = std::size_t{1} << 20U;
  return bytes_ - snapshot_bytes_ + appends_ * kCostOfAppend >
         std::max(snapshot_bytes_, kLeastGain);
}

}  // namespace muster
