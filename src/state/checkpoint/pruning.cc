#include "state/checkpoint/pruning.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "base/status.h"
#include "state/checkpoint/directories.h"
#include "state/checkpoint/file_store.h"
#include "state/checkpoint/stored_checkpoint.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kWriterPrefix = ".muster-writer-";

bool MayBeAlive(const LockFile::Found& lock, absl::Time storage_time) {
  return LockFile::Examine(lock, storage_time).holder != LockFile::Holder::kDead;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LockFile>> AnnounceWrite(const fs::path& folder, const Part& part) {
  return LockFile::Take(folder, kWriterPrefix,
                        DirectoryName{.id = part.id, .attempt = part.attempt}.Format());
}

bool IsBeingWritten(const fs::path& folder, CheckpointId id) {
  return std::ranges::any_of(LockFile::List(folder, kWriterPrefix), [&](const auto& lock) {
    const std::optional<DirectoryName> name = DirectoryName::Parse(lock.label);
    return name && name->id == id && MayBeAlive(lock, absl::Now());
  });
}

// A writer announces itself before it makes a directory, and goes only after its manifest has come.
// Hence the order of the listings.
absl::Status RemoveLeftovers(const fs::path& folder, absl::Time storage_time) {
  EmptyTrash(folder);
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> directories, ListDirectories(folder));
  std::set<std::string> live;
  for (const LockFile::Found& lock : LockFile::List(folder, kWriterPrefix)) {
    if (live.contains(lock.label)) continue;
    if (MayBeAlive(lock, storage_time)) {
      live.insert(lock.label);
    } else {
      StoreOf(folder).Remove(lock.path);
    }
  }
  // The caller has announced itself, so the listing has failed.
  if (live.empty()) return absl::OkStatus();

  absl::Status status;
  for (const std::string& directory : directories) {
    absl::string_view label = directory;
    const bool is_draft = absl::ConsumePrefix(&label, DirectoryName::kDraftPrefix);
    if (live.contains(std::string(label))) continue;
    if (!is_draft) {
      if (!DirectoryName::Parse(label).value_or(DirectoryName()).attempt) continue;
      MUSTER_ASSIGN_OR_RETURN(const auto manifests, ListManifests(folder / directory));
      if (HasAllParts(manifests)) continue;
    }
    if (HoldsOnlyOurFiles(folder / directory)) status.Update(Discard(folder / directory));
  }
  return status;
}

absl::Status RemoveOldCheckpoints(const fs::path& folder, CheckpointId written, int kept,
                                  const std::set<CheckpointId>& passed_over) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(folder));
  const auto sound = [&](const Checkpoint& checkpoint) {
    if (!checkpoint.complete || passed_over.contains(checkpoint.id)) return false;
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(checkpoint);
    return stored.ok() && stored->ReadShards().ok();
  };
  // Most often there is nothing to remove, and then no manifest needs reading.
  const auto is_older = [&](const Checkpoint& each) { return each.id.step < written.step; };
  if (std::ranges::count_if(found, is_older) < kept ||
      std::ranges::none_of(found, [&](auto& each) { return each.id == written && sound(each); })) {
    return absl::OkStatus();
  }

  // By steps, so that two writers of one step never remove each other's work.
  std::int64_t oldest_kept = written.step;
  int steps = 1;
  absl::Status status;
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.id.step >= oldest_kept) continue;
    if (steps < kept) {
      if (!sound(checkpoint)) continue;
      oldest_kept = checkpoint.id.step;
      ++steps;
    } else if (std::ranges::all_of(checkpoint.directories, HoldsOnlyOurFiles)) {
      for (const fs::path& directory : checkpoint.directories) status.Update(Discard(directory));
    }
  }
  return status;
}

}  // namespace muster
