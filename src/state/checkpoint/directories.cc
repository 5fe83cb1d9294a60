#include "state/checkpoint/directories.h"

#include <algorithm>
#include <functional>
#include <map>
#include <system_error>
#include <tuple>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/path.h"
#include "base/random.h"
#include "base/status.h"
#include "state/checkpoint/file_store.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTrashPrefix = ".muster-trash-";

bool IsOurs(const FileStore::Entry& entry) {
  return !entry.is_directory &&
         (FileName::Parse(entry.name) || entry.name.starts_with(kNewFilePrefix));
}

absl::StatusOr<std::vector<Checkpoint>> FindOnce(const fs::path& folder) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectories(folder));
  using Key = std::tuple<CheckpointId, int, std::optional<std::uint64_t>>;
  std::map<Key, std::map<int, fs::path>, std::greater<>> groups;
  for (const std::string& text : names) {
    if (const std::optional<DirectoryName> name = DirectoryName::Parse(text))
      groups[{name->id, name->shard.count, name->attempt}][name->shard.index] = folder / text;
  }
  std::vector<Checkpoint> found;
  for (const auto& [key, paths] : groups) {
    const auto& [id, shards, attempt] = key;
    Checkpoint& checkpoint = found.emplace_back(Checkpoint{id, {}, std::ssize(paths) == shards});
    for (const auto& [index, path] : paths) checkpoint.directories.push_back(path);
    if (!attempt) continue;
    MUSTER_ASSIGN_OR_RETURN(const auto manifests, ListManifests(checkpoint.directories[0]));
    checkpoint.complete = HasAllParts(manifests);
  }
  return found;
}

absl::Status Erase(const fs::path& directory) {
  FileStore& store = StoreOf(directory);
  MUSTER_ASSIGN_OR_RETURN(std::vector<FileStore::Entry> entries, store.List(directory));
  // The manifests go first, and with them the checkpoint.
  std::ranges::sort(entries, {}, &FileStore::Entry::name);
  for (const FileStore::Entry& entry : entries) {
    if (IsOurs(entry)) store.Remove(directory / entry.name);
  }
  store.RemoveIfEmpty(directory);
  MUSTER_ASSIGN_OR_RETURN(entries, store.List(directory));
  if (std::ranges::none_of(entries, IsOurs)) return absl::OkStatus();
  return absl::PermissionDeniedError("cannot remove the files of " + QuotedPath(directory));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListDirectories(const fs::path& folder) {
  MUSTER_ASSIGN_OR_RETURN(const auto entries, StoreOf(folder).List(folder));
  std::vector<std::string> names;
  for (const FileStore::Entry& entry : entries) {
    if (entry.is_directory) names.push_back(entry.name);
  }
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::vector<FileName>> ListManifests(const fs::path& directory) {
  MUSTER_ASSIGN_OR_RETURN(const auto entries, StoreOf(directory).List(directory));
  std::vector<FileName> manifests;
  for (const FileStore::Entry& entry : entries) {
    const std::optional<FileName> name = FileName::Parse(entry.name);
    if (name && name->kind == FileName::Kind::kManifest) manifests.push_back(*name);
  }
  std::ranges::sort(manifests, std::less());
  return manifests;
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
  if (std::error_code unused; !IsUrl(directory) && fs::is_symlink(directory, unused)) return false;
  const auto entries = StoreOf(directory).List(directory);
  return entries.ok() && std::ranges::all_of(*entries, IsOurs);
}

absl::Status Discard(const fs::path& directory) {
  const fs::path trash = directory.parent_path() / absl::StrCat(kTrashPrefix, RandomToken());
  // Even a new name may need room, and this is what makes some.
  return Erase(StoreOf(directory).RenameDirectory(directory, trash).ok() ? trash : directory);
}

void EmptyTrash(const fs::path& folder) {
  for (const std::string& name : ListDirectories(folder).value_or(std::vector<std::string>())) {
    if (name.starts_with(kTrashPrefix) && HoldsOnlyOurFiles(folder / name))
      Erase(folder / name).IgnoreError();
  }
}

}  // namespace muster
