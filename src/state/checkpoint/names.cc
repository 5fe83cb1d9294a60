#include "state/checkpoint/names.h"

#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/limits.h"

namespace muster {
namespace {

using Words = std::vector<absl::string_view>;

std::string Suffix(const char* title, Shard one) {
  return one.count > 1 ? absl::StrFormat(".%s-%d-of-%d", title, one.index, one.count) : "";
}

std::string Suffix(std::optional<std::uint64_t> number) {
  return number ? absl::StrFormat(".%016x", *number) : "";
}

// These take what they can. The caller compares the name with its own spelling.
void Read(absl::string_view suffix, const char* title, Shard& one) {
  const Words words = absl::StrSplit(suffix, '-');
  Shard read;
  if (words.size() == 4 && words[0] == title && absl::SimpleAtoi(words[1], &read.index) &&
      absl::SimpleAtoi(words[3], &read.count) && read.index < read.count &&
      read.count <= kMaxRanks) {
    one = read;
  }
}

void Read(absl::string_view suffix, std::optional<std::uint64_t>& number) {
  if (std::uint64_t read = 0; absl::SimpleHexAtoi(suffix, &read)) number = read;
}

}  // namespace

std::string DirectoryName::Format() const {
  return absl::StrFormat("step-%09d-%016x%s", id.step, id.tag,
                         attempt ? Suffix(attempt) : Suffix("shard", shard));
}

std::optional<DirectoryName> DirectoryName::Parse(absl::string_view name) {
  const Words parts = absl::StrSplit(name, '.');
  const Words words = absl::StrSplit(parts[0], '-');
  DirectoryName parsed;
  if (words.size() != 3 || !absl::SimpleAtoi(words[1], &parsed.id.step) ||
      !absl::SimpleHexAtoi(words[2], &parsed.id.tag)) {
    return std::nullopt;
  }
  Read(parts.back(), "shard", parsed.shard);
  Read(parts.back(), parsed.attempt);
  return parsed.Format() == name ? std::optional(parsed) : std::nullopt;
}

std::string FileName::Format() const {
  const bool is_data = kind == Kind::kData;
  return absl::StrFormat("%s%s%s%s.%s", is_data ? "state" : "manifest", Suffix("shard", shard),
                         Suffix("writer", writer), Suffix(mark), is_data ? "safetensors" : "txt");
}

std::optional<FileName> FileName::Parse(absl::string_view name) {
  FileName parsed = {.kind = absl::StartsWith(name, "state") ? Kind::kData : Kind::kManifest};
  for (const absl::string_view suffix : absl::StrSplit(name, '.')) {
    Read(suffix, "shard", parsed.shard);
    Read(suffix, "writer", parsed.writer);
    Read(suffix, parsed.mark);
  }
  return parsed.Format() == name ? std::optional(parsed) : std::nullopt;
}

bool HasAllParts(std::span<const FileName> manifests) {
  if (manifests.empty()) return false;
  const int shards = manifests[0].shard.count;
  const int writers = manifests[0].writer.count;
  if (std::ssize(manifests) != std::int64_t{shards} * writers) return false;
  for (int index = 0; index < std::ssize(manifests); ++index) {
    const FileName wanted = {.shard = {index / writers, shards},
                             .writer = {index % writers, writers},
                             .mark = manifests[index - (index % writers)].mark};
    if (manifests[index] != wanted) return false;
  }
  return true;
}

std::string StageFolder(int stage) { return absl::StrFormat("stage-%d", stage + 1); }

}  // namespace muster
