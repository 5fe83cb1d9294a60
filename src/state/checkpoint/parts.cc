#include "state/checkpoint/parts.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>
#include <system_error>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/random.h"
#include "base/status.h"
#include "state/checkpoint/files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kTrashPrefix = ".muster-trash-";

absl::StatusOr<std::vector<Checkpoint>> FindOnce(const fs::path& folder) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectories(folder));
  std::map<std::pair<CheckpointId, int>, std::vector<Part>, std::greater<>> groups;
  for (const std::string& name : names) {
    if (const std::optional<Part> part = Part::FromName(name)) {
      groups[{part->id, part->shard.count}].push_back(*part);
    }
  }
  std::vector<Checkpoint> found;
  for (auto& [key, parts] : groups) {
    std::ranges::sort(parts, {}, [](const Part& part) { return part.shard.index; });
    found.push_back({.id = key.first, .shards = key.second, .parts = std::move(parts)});
  }
  return found;
}

}  // namespace

std::string Part::Name() const {
  std::string name = absl::StrFormat("step-%09d-%016x", id.step, id.tag);
  if (shard.count > 1) absl::StrAppendFormat(&name, ".shard-%d-of-%d", shard.index, shard.count);
  return name;
}

std::optional<Part> Part::FromName(absl::string_view name) {
  const std::vector<absl::string_view> words = absl::StrSplit(name, absl::ByAnyChar("-."));
  Part part;
  if (words.size() < 3 || !absl::SimpleAtoi(words[1], &part.id.step) ||
      !absl::SimpleHexAtoi(words[2], &part.id.tag)) {
    return std::nullopt;
  }
  if (words.size() == 7 && !(absl::SimpleAtoi(words[4], &part.shard.index) &&
                             absl::SimpleAtoi(words[6], &part.shard.count))) {
    return std::nullopt;
  }
  // Any other spelling, such as a copy with ".bak" after it, is somebody else's.
  if (part.shard.index >= part.shard.count || part.Name() != name) return std::nullopt;
  return part;
}

absl::StatusOr<std::vector<std::string>> ListDirectories(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (std::error_code gone; entry->is_directory(gone)) names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return FileError("cannot list", folder, error.value());
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::vector<Checkpoint>> FindCheckpoints(const fs::path& folder) {
  // A listing is no snapshot: it can miss both a checkpoint that comes and the one that then goes.
  constexpr int kMaxListings = 8;
  MUSTER_ASSIGN_OR_RETURN(std::vector<Checkpoint> found, FindOnce(folder));
  for (int listing = 1; listing < kMaxListings; ++listing) {
    MUSTER_ASSIGN_OR_RETURN(std::vector<Checkpoint> again, FindOnce(folder));
    if (again == found) break;
    found = std::move(again);
  }
  return found;
}

bool HoldsOnlyOurFiles(const fs::path& directory) {
  std::error_code error;
  if (!fs::is_directory(fs::symlink_status(directory, error))) return false;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name != Part::kManifestFile && name != Part::kDataFile) return false;
  }
  return !error;
}

void Erase(const fs::path& directory) {
  // The data file goes last: a temporary part without one is taken to be empty.
  unlink((directory / Part::kManifestFile).c_str());
  unlink((directory / Part::kDataFile).c_str());
  rmdir(directory.c_str());
}

absl::Status Discard(const fs::path& directory) {
  const fs::path trash = directory.parent_path() / absl::StrCat(kTrashPrefix, RandomToken());
  const int error = std::rename(directory.c_str(), trash.c_str()) == 0 ? 0 : errno;
  if (error == 0) {
    Erase(trash);
  } else if (error == ENOSPC || error == EDQUOT) {
    Erase(directory);  // Even a new name needs room, and this is what makes some.
  } else if (error != ENOENT) {
    return FileError("cannot remove", directory, error);
  }
  return absl::OkStatus();
}

void EmptyTrash(const fs::path& folder) {
  for (const std::string& name : ListDirectories(folder).value_or(std::vector<std::string>())) {
    if (absl::StartsWith(name, kTrashPrefix) && HoldsOnlyOurFiles(folder / name)) {
      Erase(folder / name);
    }
  }
}

std::string StageFolder(int stage) { return absl::StrFormat("stage-%d", stage + 1); }

}  // namespace muster
