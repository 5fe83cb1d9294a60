#include "state/checkpoint/manifest.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/text.h"
#include "state/state_image.h"

namespace muster {
namespace {

constexpr int kFormat = 1;

// Every format ends in this line, so that damage is told from a later release's work.
std::string LastLine(absl::string_view before) {
  return absl::StrFormat("checksum %016x\n", XXH3_64bits(before.data(), before.size()));
}

// buffer CHECKSUM TYPE[EXTENT,...] "NAME"
std::optional<Manifest::Entry> ParseEntry(absl::string_view line) {
  std::uint64_t checksum = 0;
  if (TakeUpTo(line, ' ') != "buffer" || !absl::SimpleHexAtoi(TakeUpTo(line, ' '), &checksum)) {
    return std::nullopt;
  }
  std::optional<StateBuffer> buffer = ParseBuffer(line);
  if (!buffer) return std::nullopt;
  return Manifest::Entry{*std::move(buffer), checksum};
}

bool ParseHead(absl::string_view& text, Manifest& manifest) {
  return TakeUpTo(text, ' ') == "step" &&
         absl::SimpleAtoi(TakeUpTo(text, '\n'), &manifest.id.step) &&
         TakeUpTo(text, ' ') == "tag" &&
         absl::SimpleHexAtoi(TakeUpTo(text, '\n'), &manifest.id.tag) &&
         TakeUpTo(text, ' ') == "shard" &&
         absl::SimpleAtoi(TakeUpTo(text, ' '), &manifest.shard.index) &&
         TakeUpTo(text, ' ') == "of" &&
         absl::SimpleAtoi(TakeUpTo(text, '\n'), &manifest.shard.count) &&
         TakeUpTo(text, ' ') == "header" &&
         absl::SimpleHexAtoi(TakeUpTo(text, ' '), &manifest.header_checksum) &&
         absl::SimpleAtoi(TakeUpTo(text, '\n'), &manifest.header_bytes) &&
         manifest.header_bytes <= StateImage::kMaxBytes;
}

}  // namespace

std::uint64_t Manifest::FileBytes() const {
  std::uint64_t bytes = header_bytes;
  for (const Entry& entry : entries) bytes += entry.buffer.array.bytes();
  return bytes;
}

std::string FormatManifest(const Manifest& manifest) {
  std::string text =
      absl::StrFormat("%d muster-checkpoint\nstep %d\ntag %016x\nshard %d of %d\nheader %016x %d\n",
                      kFormat, manifest.id.step, manifest.id.tag, manifest.shard.index,
                      manifest.shard.count, manifest.header_checksum, manifest.header_bytes);
  for (const auto& [buffer, checksum] : manifest.entries) {
    absl::StrAppendFormat(&text, "buffer %016x %s\n", checksum, DescribeBuffer(buffer));
  }
  return text + LastLine(text);
}

absl::StatusOr<Manifest> ParseManifest(absl::string_view text) {
  const absl::string_view whole = text;
  text.remove_suffix(std::min(text.size(), LastLine("").size()));
  if (!absl::EndsWith(whole, LastLine(text))) {
    return absl::DataLossError("its checksum is wrong or missing");
  }
  int format = 0;
  if (!absl::SimpleAtoi(TakeUpTo(text, ' '), &format) ||
      TakeUpTo(text, '\n') != "muster-checkpoint") {
    return absl::DataLossError("it is not a checkpoint's manifest");
  }
  if (format != kFormat) {
    return absl::FailedPreconditionError(
        absl::StrFormat("it has format %d, and this release reads format %d. Use the release of "
                        "Muster that wrote it, or a later one",
                        format, kFormat));
  }

  Manifest manifest;
  if (!ParseHead(text, manifest)) return absl::DataLossError("its first lines make no sense");
  std::set<std::string> names;
  for (std::uint64_t bytes = 0; !text.empty();) {
    const absl::string_view line = TakeUpTo(text, '\n');
    std::optional<Manifest::Entry> entry = ParseEntry(line);
    if (entry) bytes += entry->buffer.array.bytes();
    if (!entry || bytes > StateImage::kMaxBytes || !names.insert(entry->buffer.name).second) {
      return absl::DataLossError(absl::StrFormat("its line %s makes no sense", Quoted(line)));
    }
    manifest.entries.push_back(*std::move(entry));
  }
  return manifest;
}

}  // namespace muster
