#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/strings/string_view.h>

// What a checkpoint's directories and files are called. docs/checkpoints.md has examples. A name is
// Muster's only if it is spelt just so: any other, such as a copy's with ".bak", is somebody
// else's.
namespace muster {

// One of several: a rank in its replica, or a replica among those that write a checkpoint.
struct Shard {
  int index = 0;
  int count = 1;

  friend auto operator<=>(const Shard&, const Shard&) = default;
};

// `tag` names the exact version, so parts of different histories never mix. Later steps are
// greater.
struct CheckpointId {
  std::int64_t step = 0;
  std::uint64_t tag = 0;

  friend auto operator<=>(const CheckpointId&, const CheckpointId&) = default;
};

// What one process writes: one writer's share of one shard.
struct Part {
  CheckpointId id;
  Shard shard;
  Shard writer;
  std::uint64_t attempt = 0;  // The same for all parts that are written together, and for no other.
};

struct DirectoryName {
  static constexpr const char* kDraftPrefix = ".muster-draft-";

  CheckpointId id;
  Shard shard;  // Format 1 has a directory for each.
  // Set for one that is written under this name, and so may be unfinished. That is a draft's name
  // after the prefix, and the only name that there is where directories cannot be renamed.
  std::optional<std::uint64_t> attempt;

  std::string Format() const;
  static std::optional<DirectoryName> Parse(absl::string_view name);
};

struct FileName {
  enum class Kind : bool { kManifest, kData };

  Kind kind = Kind::kManifest;
  Shard shard;
  Shard writer;
  // For one of several writers' manifests, the hash of the shard's whole state. For data that is
  // not all of a part, what tells it from the rest.
  std::optional<std::uint64_t> mark;

  std::string Format() const;
  static std::optional<FileName> Parse(absl::string_view name);

  friend auto operator<=>(const FileName&, const FileName&) = default;
};

// Whether these are the manifests of all parts, whose writers had the same state. They are sorted.
bool HasAllParts(std::span<const FileName> manifests);

// The folder, inside one that stages share, of any but the first. `stage` counts from zero.
std::string StageFolder(int stage);

}  // namespace muster
