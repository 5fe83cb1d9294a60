#include "state/checkpoint/manifest.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "base/text.h"
#include "state/state_buffer.h"
#include "state/xxh3.h"

namespace muster {
namespace {

constexpr int kFormat = 2;

// Every format ends in this line, so that damage is told from a later release's work.
std::string LastLine(absl::string_view before) {
  return absl::StrFormat("checksum %016x\n", XXH3_64bits(before.data(), before.size()));
}

// Each of these takes the next word of a line.
bool TakeWord(absl::string_view& line, const char* word) { return TakeUpTo(line, ' ') == word; }

bool TakeNumber(absl::string_view& line, auto& number) {
  return absl::SimpleAtoi(TakeUpTo(line, ' '), &number);
}

bool TakeSize(absl::string_view& line, std::uint64_t& size) {
  return TakeNumber(line, size) && size <= kMaxStateBytes;
}

bool TakeHex(absl::string_view& line, std::uint64_t& number) {
  return absl::SimpleHexAtoi(TakeUpTo(line, ' '), &number);
}

bool TakeHeader(absl::string_view& line, Manifest::File& file) {
  return TakeWord(line, "header") && TakeHex(line, file.header_checksum) &&
         TakeSize(line, file.header_bytes);
}

bool ParsePlace(absl::string_view line, const char* title, Shard& one) {
  return TakeWord(line, title) && TakeNumber(line, one.index) && TakeWord(line, "of") &&
         TakeNumber(line, one.count);
}

bool ParseHead(int format, absl::string_view& text, Manifest& manifest) {
  absl::string_view step = TakeUpTo(text, '\n');
  absl::string_view tag = TakeUpTo(text, '\n');
  if (!TakeWord(step, "step") || !TakeNumber(step, manifest.id.step) || !TakeWord(tag, "tag") ||
      !TakeHex(tag, manifest.id.tag) ||
      !ParsePlace(TakeUpTo(text, '\n'), "shard", manifest.shard)) {
    return false;
  }
  absl::string_view line = TakeUpTo(text, '\n');
  if (format > 1) return ParsePlace(line, "writer", manifest.writer);
  Manifest::File& file = manifest.files.emplace_back(Manifest::File{{FileName::Kind::kData}});
  const bool parsed = TakeHeader(line, file);
  file.bytes = file.header_bytes;
  return parsed;
}

bool ParseEntry(absl::string_view line, Manifest& manifest) {
  std::optional<StateBuffer> buffer = ParseBuffer(line);
  if (!buffer) return false;
  manifest.entries.push_back({*std::move(buffer)});
  return true;
}

// Its one file has the buffers whole, and one after the other.
bool ParseLineOfFormat1(absl::string_view line, Manifest& manifest) {
  Manifest::File& file = manifest.files[0];
  Manifest::Chunk chunk = {.file_offset = file.bytes};
  if (!TakeWord(line, "buffer") || !TakeHex(line, chunk.checksum) || !ParseEntry(line, manifest))
    return false;
  Manifest::Entry& entry = manifest.entries.back();
  chunk.bytes = entry.buffer.array.bytes();
  if (chunk.bytes > 0) entry.chunks.push_back(chunk);
  file.bytes += chunk.bytes;
  return file.bytes <= kMaxStateBytes;
}

bool ParseFile(absl::string_view line, Manifest& manifest) {
  Manifest::File& file = manifest.files.emplace_back();
  const std::optional<FileName> name = FileName::Parse(TakeUpTo(line, ' '));
  file.name = name.value_or(FileName());
  return file.name.kind == FileName::Kind::kData && TakeSize(line, file.bytes) &&
         TakeHeader(line, file) && file.header_bytes <= file.bytes;
}

bool ParseChunk(absl::string_view line, Manifest& manifest) {
  if (manifest.entries.empty()) return false;
  Manifest::Entry& entry = manifest.entries.back();
  Manifest::Chunk& chunk = entry.chunks.emplace_back();
  return TakeHex(line, chunk.checksum) && TakeSize(line, chunk.begin) &&
         TakeSize(line, chunk.bytes) && TakeWord(line, "file") && TakeNumber(line, chunk.file) &&
         TakeSize(line, chunk.file_offset) && chunk.bytes > 0 &&
         chunk.begin + chunk.bytes <= entry.buffer.array.bytes() &&
         chunk.file < manifest.files.size() &&
         chunk.file_offset + chunk.bytes <= manifest.files[chunk.file].bytes;
}

bool ParseLine(absl::string_view line, Manifest& manifest) {
  const absl::string_view kind = TakeUpTo(line, ' ');
  if (kind == "file") return ParseFile(line, manifest);
  if (kind == "chunk") return ParseChunk(line, manifest);
  if ((kind != "buffer" && kind != "scalar") || !ParseEntry(line, manifest)) return false;
  StateBuffer& buffer = manifest.entries.back().buffer;
  buffer.scalar = kind == "scalar";
  return CheckBuffer(buffer).ok();
}

}  // namespace

std::string FormatManifest(const Manifest& manifest) {
  std::string text =
      absl::StrFormat("%d muster-checkpoint\nstep %d\ntag %016x\nshard %d of %d\nwriter %d of %d\n",
                      kFormat, manifest.id.step, manifest.id.tag, manifest.shard.index,
                      manifest.shard.count, manifest.writer.index, manifest.writer.count);
  for (const Manifest::File& file : manifest.files) {
    absl::StrAppendFormat(&text, "file %s %d header %016x %d\n", file.name.Format(), file.bytes,
                          file.header_checksum, file.header_bytes);
  }
  for (const auto& [buffer, chunks] : manifest.entries) {
    absl::StrAppendFormat(&text, "%s %s\n", buffer.scalar ? "scalar" : "buffer",
                          DescribeBuffer(buffer));
    for (const Manifest::Chunk& chunk : chunks) {
      absl::StrAppendFormat(&text, "chunk %016x %d %d file %d %d\n", chunk.checksum, chunk.begin,
                            chunk.bytes, chunk.file, chunk.file_offset);
    }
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
  if (!TakeNumber(text, format) || TakeUpTo(text, '\n') != "muster-checkpoint") {
    return absl::DataLossError("it is not a checkpoint's manifest");
  }
  if (format < 1 || format > kFormat) {
    return absl::FailedPreconditionError(
        absl::StrFormat("it has format %d, and this release reads up to %d. Use the release of "
                        "Muster that wrote it, or a later one",
                        format, kFormat));
  }

  Manifest manifest;
  if (!ParseHead(format, text, manifest))
    return absl::DataLossError("its first lines make no sense");
  std::set<std::string> names;
  while (!text.empty()) {
    const absl::string_view line = TakeUpTo(text, '\n');
    const bool parsed = (format == 1 ? ParseLineOfFormat1 : ParseLine)(line, manifest);
    if (!manifest.entries.empty()) names.insert(manifest.entries.back().buffer.name);
    if (!parsed || names.size() != manifest.entries.size())
      return absl::DataLossError(absl::StrFormat("its line %s makes no sense", Quoted(line)));
  }
  return manifest;
}

}  // namespace muster
