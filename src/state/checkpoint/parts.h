#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace muster {

// This rank's part of a replica.
struct Shard {
  int index = 0;
  int count = 1;

  friend bool operator==(const Shard&, const Shard&) = default;
};

// `tag` names the exact version, so shards of different writers never mix. Later steps are greater.
struct CheckpointId {
  std::int64_t step = 0;
  std::uint64_t tag = 0;

  friend auto operator<=>(const CheckpointId&, const CheckpointId&) = default;
};

// One shard of one checkpoint: a directory of these two files, which comes and goes by one rename.
struct Part {
  static constexpr const char* kManifestFile = "manifest.txt";
  static constexpr const char* kDataFile = "state.safetensors";

  CheckpointId id;
  Shard shard;

  // "step-000001000-00c0ffee00c0ffee", with ".shard-0-of-2" after it if there are several.
  std::string Name() const;
  static std::optional<Part> FromName(absl::string_view name);

  friend bool operator==(const Part&, const Part&) = default;
};

// The parts that belong together.
struct Checkpoint {
  CheckpointId id;
  int shards = 1;
  std::vector<Part> parts;  // Those that are there, by index.

  bool complete() const { return std::ssize(parts) == shards; }
  friend bool operator==(const Checkpoint&, const Checkpoint&) = default;
};

// The names of the directories in `folder`, sorted. One that does not exist has none.
absl::StatusOr<std::vector<std::string>> ListDirectories(const std::filesystem::path& folder);

// Complete or not, the newest first.
absl::StatusOr<std::vector<Checkpoint>> FindCheckpoints(const std::filesystem::path& folder);

// Whether it is a directory, not a link to one, with nothing in it but a part's files.
bool HoldsOnlyOurFiles(const std::filesystem::path& directory);

// Removes a part's files and then the directory, if that leaves it empty.
void Erase(const std::filesystem::path& directory);

// The same, but its name goes first, so nobody finds half of it there. EmptyTrash() finishes the
// work of one that was killed.
absl::Status Discard(const std::filesystem::path& directory);
void EmptyTrash(const std::filesystem::path& folder);

// The folder, inside one that stages share, of any but the first. `stage` counts from zero.
std::string StageFolder(int stage);

}  // namespace muster
