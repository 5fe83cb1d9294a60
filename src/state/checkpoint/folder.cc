#include "state/checkpoint/folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <mutex>
#include <set>
#include <system_error>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/path.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/files.h"
#include "state/checkpoint/part_files.h"
#include "state/checkpoint/parts.h"
#include "state/checkpoint/pruning.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// All that a checkpoint needs of a file system: some that are mounted from object stores lack it.
absl::Status TryWriting(const fs::path& folder) {
  MUSTER_RETURN_IF_ERROR(CreateDirectories(folder));
  const fs::path first = folder / absl::StrCat(".muster-trial-", RandomToken());
  const fs::path second = first.native() + "-renamed";
  const absl::Cleanup erase = [&] {
    Erase(first);
    Erase(second);
  };
  if (mkdir(first.c_str(), 0777) != 0) return FileError("cannot write in", folder);
  MUSTER_RETURN_IF_ERROR(WriteNewFile(first / Part::kDataFile, "trial"));
  if (std::rename(first.c_str(), second.c_str()) != 0) {
    return FileError("cannot rename a folder in", folder);
  }
  return SyncDirectory(folder);
}

// Gives the manifest's buffers the memory that `allocate` offers.
absl::Status AllocateBuffers(Manifest& manifest,
                             absl::FunctionRef<absl::StatusOr<State>(const State&)> allocate) {
  State wanted;
  for (const Manifest::Entry& entry : manifest.entries) wanted.push_back(entry.buffer);
  std::ranges::sort(wanted, {}, &StateBuffer::name);
  MUSTER_ASSIGN_OR_RETURN(State given, allocate(wanted));
  std::ranges::sort(given, {}, &StateBuffer::name);
  for (Manifest::Entry& entry : manifest.entries) {
    Array& array = entry.buffer.array;
    const auto found = std::ranges::lower_bound(given, entry.buffer.name, {}, &StateBuffer::name);
    if (found == given.end() || found->name != entry.buffer.name ||
        found->array.type != array.type || found->array.count != array.count ||
        (found->array.data == nullptr && array.count > 0)) {
      return absl::InternalError("there is no room for the buffer " + Quoted(entry.buffer.name));
    }
    array.data = found->array.data;
  }
  return absl::OkStatus();
}

absl::Status Verify(const fs::path& folder, const Part& part) {
  MUSTER_ASSIGN_OR_RETURN(const Manifest manifest, InspectPart(folder, part));
  return ReadData(folder, manifest);
}

absl::Status WriteUnlessThere(const fs::path& folder, const Part& part, Snapshot& state) {
  const fs::path path = folder / part.Name();
  if (absl::Status there = Verify(folder, part); !absl::IsDataLoss(there)) return there;

  TempPart temp_part;
  MUSTER_RETURN_IF_ERROR(temp_part.Begin(folder, part));
  MUSTER_RETURN_IF_ERROR(temp_part.Fill(part, state));
  absl::Status published = temp_part.Publish(path);
  if (!absl::IsAlreadyExists(published)) return published;

  // Either another writer was quicker, or a damaged one is in the way.
  if (absl::Status there = Verify(folder, part); !absl::IsDataLoss(there)) return there;
  if (HoldsOnlyOurFiles(path)) MUSTER_RETURN_IF_ERROR(Discard(path));
  return temp_part.Publish(path);
}

}  // namespace

absl::StatusOr<CheckpointFolder> CheckpointFolder::Open(const std::string& path, Shard shard,
                                                        int kept) {
  if (kept < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("at least one checkpoint must be kept, not %d", kept));
  }
  if (shard.index < 0 || shard.index >= shard.count || shard.count > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no shard %d of %d", shard.index, shard.count));
  }
  const absl::StatusOr<fs::path> parsed = ParseLocalPath(path);
  const absl::Status prepared = parsed.ok() ? TryWriting(*parsed) : parsed.status();
  if (!prepared.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the checkpoint folder is of no use: ", prepared.message()));
  }
  CheckpointFolder folder;
  folder.path_ = *parsed;
  folder.shard_ = shard;
  folder.kept_ = kept;
  return folder;
}

absl::StatusOr<std::vector<CheckpointId>> CheckpointFolder::List() const {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(path_));
  const auto newest = std::ranges::find_if(found, &Checkpoint::complete);
  if (newest == found.end()) {
    if (!found.empty()) {
      LogWarning(absl::StrFormat("no checkpoint in %s has all its shards: step %d has %d of %d",
                                 QuotedPath(path_), found[0].id.step, found[0].parts.size(),
                                 found[0].shards));
    }
    return std::vector<CheckpointId>();
  }
  if (newest->shards != shard_.count) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the checkpoint of step %d in %s was written with %d ranks per replica, and this job has "
        "%d. Use the same number, or another folder",
        newest->id.step, QuotedPath(path_), newest->shards, shard_.count));
  }
  absl::Status inspected = InspectPart(path_, {newest->id, shard_}).status();
  if (absl::IsFailedPrecondition(inspected)) return inspected;

  std::vector<CheckpointId> ids;
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.complete() && checkpoint.shards == newest->shards) ids.push_back(checkpoint.id);
  }
  return ids;
}

CheckpointFolder::Presence CheckpointFolder::Find(CheckpointId id) const {
  // The temporary parts first, so that one which is published meanwhile is found under its new
  // name.
  const std::vector<Part> temp_parts = SweepTempParts(path_).value_or(std::vector<Part>());
  const std::vector<Checkpoint> found = FindCheckpoints(path_).value_or(std::vector<Checkpoint>());
  const auto checkpoint = std::ranges::find(found, id, &Checkpoint::id);
  if (checkpoint != found.end() && checkpoint->complete()) return Presence::kThere;
  return std::ranges::count(temp_parts, id, &Part::id) > 0 ? Presence::kUnderWay
                                                           : Presence::kAbsent;
}

std::string CheckpointFolder::PathOf(CheckpointId id) const {
  return path_ / Part{id, shard_}.Name();
}

absl::Status CheckpointFolder::Read(
    CheckpointId id, absl::FunctionRef<absl::StatusOr<State>(const State&)> allocate) const {
  const auto unless_pruned = [&](absl::Status status) {
    std::error_code error;
    if (!absl::IsDataLoss(status) || fs::exists(PathOf(id), error) || error) return status;
    return absl::NotFoundError(QuotedPath(PathOf(id)) + " is no longer there");
  };
  // Now, since one that comes during the read is a live writer's.
  const std::vector<Checkpoint> found = FindCheckpoints(path_).value_or(std::vector<Checkpoint>());

  absl::StatusOr<Manifest> manifest = InspectPart(path_, {id, shard_});
  MUSTER_RETURN_IF_ERROR(unless_pruned(manifest.status()));
  MUSTER_RETURN_IF_ERROR(AllocateBuffers(*manifest, allocate));
  MUSTER_RETURN_IF_ERROR(unless_pruned(ReadData(path_, *manifest)));

  const std::lock_guard lock(passed_over_->mutex);
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.id > id) passed_over_->ids.insert(checkpoint.id);
  }
  passed_over_->ids.erase(id);
  return absl::OkStatus();
}

absl::Status CheckpointFolder::Write(CheckpointId id, const State& state) const {
  Snapshot snapshot(state);
  return Write(id, snapshot);
}

absl::Status CheckpointFolder::Write(CheckpointId id, Snapshot& state) const {
  if (id.step < 0) return absl::InvalidArgumentError("a checkpoint's step cannot be negative");
  const Part part = {id, shard_};
  const auto warn = [](const absl::Status& status) {
    if (!status.ok()) LogWarning(status.message());
  };
  MUSTER_RETURN_IF_ERROR(CreateDirectories(path_));
  warn(RemoveLeftovers(path_, part));
  MUSTER_RETURN_IF_ERROR(WriteUnlessThere(path_, part, state));
  MUSTER_RETURN_IF_ERROR(SyncDirectory(path_));

  std::unique_lock lock(passed_over_->mutex);
  const std::set<CheckpointId> passed_over = passed_over_->ids;
  lock.unlock();
  warn(RemoveOldCheckpoints(path_, part, kept_, passed_over));
  return absl::OkStatus();
}

bool CheckpointFolder::DiscardIfOther(CheckpointId id, const State& state) const {
  const absl::StatusOr<Manifest> manifest = InspectPart(path_, {id, shard_});
  return manifest.ok() && Differs(*manifest, state) && HoldsOnlyOurFiles(PathOf(id)) &&
         Discard(PathOf(id)).ok();
}

}  // namespace muster
