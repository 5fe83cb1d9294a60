#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "state/checkpoint/names.h"

// Finds and removes the directories of checkpoints, by names alone.
namespace muster {

struct Checkpoint {
  CheckpointId id;
  std::vector<std::filesystem::path> directories;  // One, or in format 1 one for each shard.
  bool complete = false;                           // It may still be damaged.

  friend bool operator==(const Checkpoint&, const Checkpoint&) = default;
};

// Sorted. A folder that does not exist has none.
absl::StatusOr<std::vector<std::string>> ListDirectories(const std::filesystem::path& folder);
absl::StatusOr<std::vector<FileName>> ListManifests(const std::filesystem::path& directory);

// Complete or not, the newest first. Two may have the same id.
absl::StatusOr<std::vector<Checkpoint>> FindCheckpoints(const std::filesystem::path& folder);

// Whether it is a directory, not a link to one, with nothing in it but a checkpoint's files.
bool HoldsOnlyOurFiles(const std::filesystem::path& directory);

// Removes a checkpoint's files and then the directory, so that nobody finds half of it there.
// EmptyTrash() finishes the work of one that was killed.
absl::Status Discard(const std::filesystem::path& directory);
void EmptyTrash(const std::filesystem::path& folder);

}  // namespace muster
