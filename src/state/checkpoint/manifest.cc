#include "state/checkpoint/manifest.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <xxhash.h>

#include "base/text.h"

namespace muster {
namespace {

constexpr int kFormat = 1;
constexpr std::uint64_t kMaxFileBytes = std::uint64_t{1} << 60U;

// Every format ends in this line, so that damage is told from a later release's work.
std::string LastLine(absl::string_view before) {
  return absl::StrFormat("checksum %016x\n", XXH3_64bits(before.data(), before.size()));
}

std::string Escaped(const std::string& name) {
  return Printable(name) == name ? absl::Utf8SafeCEscape(name) : absl::CEscape(name);
}

// Takes the text up to the next `end`, and that too.
absl::string_view Take(absl::string_view& text, char end) {
  const std::pair<absl::string_view, absl::string_view> halves =
      absl::StrSplit(text, absl::MaxSplits(end, 1));
  text = halves.second;
  return halves.first;
}

std::optional<std::size_t> ElementsOf(const StateBuffer& buffer) {
  const std::size_t size = SizeOf(buffer.array.type);
  std::uint64_t bytes = size;
  for (const std::int64_t extent : buffer.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  if (size == 0 || bytes > kMaxFileBytes) return std::nullopt;
  return bytes / size;
}

// buffer CHECKSUM TYPE[EXTENT,...] "NAME"
std::optional<Manifest::Entry> ParseEntry(absl::string_view line) {
  Manifest::Entry entry;
  if (Take(line, ' ') != "buffer" || !absl::SimpleHexAtoi(Take(line, ' '), &entry.checksum)) {
    return std::nullopt;
  }
  StateBuffer& buffer = entry.buffer;
  const auto* type = std::ranges::find(kDataTypes, Take(line, '['), &DataTypeInfo::name);
  if (type == kDataTypes.end()) return std::nullopt;
  buffer.array.type = static_cast<DataType>(type - kDataTypes.begin());
  for (const absl::string_view extent : absl::StrSplit(Take(line, ']'), ',')) {
    if (!absl::SimpleAtoi(extent, &buffer.shape.emplace_back())) return std::nullopt;
  }
  const std::optional<std::size_t> count = ElementsOf(buffer);
  if (!count || !absl::ConsumePrefix(&line, " \"") || !absl::ConsumeSuffix(&line, "\"") ||
      !absl::CUnescape(line, &buffer.name) || buffer.name.empty()) {
    return std::nullopt;
  }
  buffer.array.count = *count;
  return entry;
}

bool ParseHead(absl::string_view& text, Manifest& manifest) {
  return Take(text, ' ') == "step" && absl::SimpleAtoi(Take(text, '\n'), &manifest.id.step) &&
         Take(text, ' ') == "tag" && absl::SimpleHexAtoi(Take(text, '\n'), &manifest.id.tag) &&
         Take(text, ' ') == "shard" && absl::SimpleAtoi(Take(text, ' '), &manifest.shard.index) &&
         Take(text, ' ') == "of" && absl::SimpleAtoi(Take(text, '\n'), &manifest.shard.count) &&
         Take(text, ' ') == "header" &&
         absl::SimpleHexAtoi(Take(text, ' '), &manifest.header_checksum) &&
         absl::SimpleAtoi(Take(text, '\n'), &manifest.header_bytes) &&
         manifest.header_bytes <= kMaxFileBytes;
}

}  // namespace

std::uint64_t Manifest::FileBytes() const {
  std::uint64_t bytes = header_bytes;
  for (const Entry& entry : entries) bytes += entry.buffer.array.bytes();
  return bytes;
}

bool ShapeFits(const StateBuffer& buffer) { return ElementsOf(buffer) == buffer.array.count; }

std::string FormatManifest(const Manifest& manifest) {
  std::string text =
      absl::StrFormat("%d muster-checkpoint\nstep %d\ntag %016x\nshard %d of %d\nheader %016x %d\n",
                      kFormat, manifest.id.step, manifest.id.tag, manifest.shard.index,
                      manifest.shard.count, manifest.header_checksum, manifest.header_bytes);
  for (const auto& [buffer, checksum] : manifest.entries) {
    absl::StrAppendFormat(&text, "buffer %016x %s[%s] \"%s\"\n", checksum,
                          NameOf(buffer.array.type), absl::StrJoin(buffer.shape, ","),
                          Escaped(buffer.name));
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
  if (!absl::SimpleAtoi(Take(text, ' '), &format) || Take(text, '\n') != "muster-checkpoint") {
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
    const absl::string_view line = Take(text, '\n');
    std::optional<Manifest::Entry> entry = ParseEntry(line);
    if (entry) bytes += entry->buffer.array.bytes();
    if (!entry || bytes > kMaxFileBytes || !names.insert(entry->buffer.name).second) {
      return absl::DataLossError(absl::StrFormat("its line %s makes no sense", Quoted(line)));
    }
    manifest.entries.push_back(*std::move(entry));
  }
  return manifest;
}

}  // namespace muster
