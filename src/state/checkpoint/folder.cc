#include "state/checkpoint/folder.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "state/checkpoint/directories.h"
#include "state/checkpoint/file_store.h"
#include "state/checkpoint/part_writer.h"
#include "state/checkpoint/pruning.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

void Warn(const absl::Status& status) {
  if (!status.ok()) LogWarning(status.message());
}

std::optional<Checkpoint> AsCheckpoint(const fs::path& directory) {
  return IdentifyCheckpoint(directory).value_or(std::nullopt);
}

// The job would otherwise start from the beginning.
absl::Status CheckIsNoCheckpoint(const fs::path& folder) {
  const std::optional<Checkpoint> checkpoint = AsCheckpoint(folder);
  // A folder that has checkpoints inside it as well resumes from those.
  if (!checkpoint || !FindCheckpoints(folder).value_or(std::vector<Checkpoint>()).empty())
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is itself the checkpoint of step %d. To go on from it, give a folder in which it is the "
      "newest, under the name %s",
      QuotedPath(folder), checkpoint->id.step, DirectoryName{checkpoint->id}.Format()));
}

void WarnOfRenamed(const fs::path& folder) {
  for (const std::string& name : ListDirectories(folder).value_or(std::vector<std::string>())) {
    if (name.starts_with('.') || DirectoryName::Parse(name)) continue;
    if (const std::optional<Checkpoint> checkpoint = AsCheckpoint(folder / name)) {
      return LogWarning(
          absl::StrFormat("the job does not resume from %s, unless you rename it to %s",
                          QuotedPath(folder / name), DirectoryName{checkpoint->id}.Format()));
    }
  }
}

// Of a state that nobody changes meanwhile.
absl::StatusOr<std::unique_ptr<Snapshot>> SnapshotOf(const State& state) {
  MUSTER_ASSIGN_OR_RETURN(StateImage image, StateImage::Create(state, StateImage::Use::kRead));
  return std::make_unique<Snapshot>(std::move(image), nullptr);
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
  const absl::StatusOr<fs::path> parsed = ParseStorePath(path);
  CheckpointFolder folder;
  folder.path_ = parsed.value_or(fs::path());
  folder.shard_ = shard;
  folder.kept_ = kept;
  absl::Status prepared = parsed.ok() ? CheckIsNoCheckpoint(*parsed) : parsed.status();
  if (prepared.ok()) prepared = folder.TryWriting();
  if (prepared.ok()) return folder;
  return absl::InvalidArgumentError(
      absl::StrCat("the checkpoint folder is of no use: ", prepared.message()));
}

absl::Status CheckpointFolder::TryWriting() {
  FileStore& store = StoreOf(path_);
  MUSTER_RETURN_IF_ERROR(store.CreateDirectories(path_));
  fs::path trial = path_ / absl::StrCat(".muster-trial-", RandomToken());
  const fs::path file = trial / FileName().Format();
  absl::Status status = store.CreateDirectories(trial);
  if (status.ok()) status = store.Put(file, "trial");
  if (status.ok()) {
    links_ = store.Link(file, trial / FileName{FileName::Kind::kData}.Format()).ok();
    const fs::path renamed = trial.native() + "-renamed";
    renames_ = store.RenameDirectory(trial, renamed).ok();
    if (renames_) trial = renamed;
  }
  Discard(trial).IgnoreError();
  return status.ok() ? store.SyncDirectory(path_) : status;
}

absl::StatusOr<std::vector<CheckpointId>> CheckpointFolder::List() const {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(path_));
  std::vector<CheckpointId> ids;
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.complete && (ids.empty() || ids.back() != checkpoint.id))
      ids.push_back(checkpoint.id);
  }
  if (found.empty()) WarnOfRenamed(path_);
  if (ids.empty() && !found.empty() && !IsBeingWritten(path_, found[0].id)) {
    LogWarning(absl::StrFormat("no checkpoint in %s is complete: step %d lacks some of its parts",
                               QuotedPath(path_), found[0].id.step));
  }
  return ids;
}

std::vector<Checkpoint> CheckpointFolder::Copies(CheckpointId id) const {
  std::vector<Checkpoint> found = FindCheckpoints(path_).value_or(std::vector<Checkpoint>());
  std::erase_if(found, [&](const Checkpoint& each) { return each.id != id || !each.complete; });
  return found;
}

CheckpointFolder::Presence CheckpointFolder::Find(CheckpointId id) const {
  // The writers first, so that one which finishes meanwhile is not missed.
  const bool is_under_way = IsBeingWritten(path_, id);
  if (!Copies(id).empty()) return Presence::kThere;
  return is_under_way ? Presence::kUnderWay : Presence::kAbsent;
}

std::string CheckpointFolder::PathOf(CheckpointId id) const {
  const std::vector<Checkpoint> copies = Copies(id);
  return copies.empty() ? path_ / DirectoryName{id}.Format() : copies[0].directories[0];
}

std::optional<absl::Time> CheckpointFolder::WrittenAt(CheckpointId id) const {
  const std::vector<Checkpoint> copies = Copies(id);
  if (copies.empty()) return std::nullopt;
  const absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(copies[0]);
  return stored.ok() ? stored->WrittenAt() : std::nullopt;
}

absl::Status CheckpointFolder::Read(CheckpointId id, Allocate allocate) const {
  // Now, since one that comes during the read is a live writer's.
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(path_));
  absl::Status status = absl::DataLossError("");
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.id != id || !checkpoint.complete || !absl::IsDataLoss(status)) continue;
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(checkpoint);
    status = stored.ok() ? ReadState(*stored, shard_, allocate) : stored.status();
  }
  if (absl::IsDataLoss(status) && (status.message().empty() || Copies(id).empty()))
    return absl::NotFoundError(QuotedPath(PathOf(id)) + " is no longer there");

  const std::lock_guard lock(learnt_->mutex);
  if (absl::IsDataLoss(status)) learnt_->damaged.insert(id);
  MUSTER_RETURN_IF_ERROR(status);
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.id > id) learnt_->passed_over.insert(checkpoint.id);
  }
  learnt_->passed_over.erase(id);
  return absl::OkStatus();
}

std::set<CheckpointId> CheckpointFolder::PassedOver() const {
  const std::lock_guard lock(learnt_->mutex);
  return learnt_->passed_over;
}

absl::Status CheckpointFolder::Write(CheckpointId id, const State& state,
                                     std::optional<std::uint64_t> attempt) const {
  MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<Snapshot> snapshot, SnapshotOf(state));
  const Part part = {.id = id, .shard = shard_, .attempt = attempt.value_or(RandomId())};
  return Write(part, *snapshot, [](Phase /*phase*/) {}).status();
}

absl::StatusOr<std::uint64_t> CheckpointFolder::Write(const Part& part, Snapshot& state,
                                                      const Observer& observer) const {
  if (part.id.step < 0) return absl::InvalidArgumentError("a checkpoint's step cannot be negative");
  FileStore& store = StoreOf(path_);
  MUSTER_RETURN_IF_ERROR(store.CreateDirectories(path_));
  MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<LockFile> announced, AnnounceWrite(path_, part));
  observer(Phase::kHashing);
  PartWriter writer(part, state);
  MUSTER_RETURN_IF_ERROR(writer.Hash());
  observer(Phase::kPlanning);
  if (links_ && state.image().bytes() >= kLargeState) ReuseUnchanged(part.id, writer);
  observer(Phase::kWriting);
  if (shard_.index == 0) Warn(RemoveLeftovers(path_, announced->StorageTime()));

  const std::string name = DirectoryName{.id = part.id, .attempt = part.attempt}.Format();
  const fs::path directory = path_ / (renames_ ? DirectoryName::kDraftPrefix + name : name);
  MUSTER_RETURN_IF_ERROR(writer.Write(directory));
  // Two may both be last, and the other may have renamed it already.
  const absl::Status synced = store.SyncDirectory(directory);
  if (!absl::IsNotFound(synced)) MUSTER_RETURN_IF_ERROR(synced);
  MUSTER_ASSIGN_OR_RETURN(const std::vector<FileName> manifests, ListManifests(directory));
  if (HasAllParts(manifests)) {
    if (renames_) MUSTER_RETURN_IF_ERROR(Publish(directory, part.id));
    MUSTER_RETURN_IF_ERROR(store.SyncDirectory(path_));
    Warn(RemoveOldCheckpoints(path_, part.id, kept_, PassedOver()));
    if (shard_.count > 1 && !learnt_->has_checked_parts.exchange(true)) Warn(CheckParts(part.id));
  } else if (part.shard.count * part.writer.count == 1) {
    return absl::AbortedError("something has removed the new files from " + QuotedPath(path_));
  }
  return writer.written_bytes();
}

// The job itself would never notice wrong offsets, as each rank reads back its own part.
absl::Status CheckpointFolder::CheckParts(CheckpointId id) const {
  for (const Checkpoint& checkpoint : Copies(id)) {
    MUSTER_ASSIGN_OR_RETURN(StoredCheckpoint stored, StoredCheckpoint::Open(checkpoint));
    MUSTER_RETURN_IF_ERROR(ListWholeBuffers(stored).status());
  }
  return absl::OkStatus();
}

void CheckpointFolder::ReuseUnchanged(CheckpointId id, PartWriter& writer) const {
  const std::set<CheckpointId> passed_over = PassedOver();
  const std::vector<Checkpoint> found = FindCheckpoints(path_).value_or(std::vector<Checkpoint>());
  const auto last = std::ranges::find_if(found, [&](const Checkpoint& each) {
    return each.complete && each.id.step < id.step && !passed_over.contains(each.id);
  });
  if (last == found.end()) return;
  if (const std::lock_guard lock(learnt_->mutex); learnt_->damaged.contains(last->id)) return;
  absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(*last);
  if (!stored.ok() || stored->shards() != shard_.count) return;
  if (const auto shard = stored->ReadShard(shard_.index); shard.ok()) writer.Reuse(**shard);
}

absl::Status CheckpointFolder::Publish(const fs::path& draft, CheckpointId id) const {
  const fs::path path = path_ / DirectoryName{id}.Format();
  absl::Status renamed = StoreOf(path).RenameDirectory(draft, path);
  if (absl::IsAlreadyExists(renamed)) {
    // Either another attempt was quicker, or a damaged one is in the way.
    absl::StatusOr<StoredCheckpoint> there = StoredCheckpoint::Open({id, {path}});
    renamed = there.ok() ? there->Verify() : there.status();
    if (absl::IsDataLoss(renamed)) {
      if (HoldsOnlyOurFiles(path)) Warn(Discard(path));
      renamed = StoreOf(path).RenameDirectory(draft, path);
    }
  }
  Discard(draft).IgnoreError();
  return absl::IsNotFound(renamed) && !Copies(id).empty() ? absl::OkStatus() : renamed;
}

bool CheckpointFolder::DiscardIfOther(CheckpointId id, const State& state) const {
  bool discarded = false;
  for (const Checkpoint& checkpoint : Copies(id)) {
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(checkpoint);
    if (!stored.ok() || stored->shards() != shard_.count) continue;
    const absl::StatusOr<const StoredShard*> shard = stored->ReadShard(shard_.index);
    const absl::StatusOr<std::unique_ptr<Snapshot>> snapshot = SnapshotOf(state);
    if (!shard.ok() || !snapshot.ok()) continue;
    PartWriter own({}, **snapshot);
    discarded |= own.Hash().ok() && !own.Matches(**shard) && HoldsOnlyOurFiles(stored->path()) &&
                 Discard(stored->path()).ok();
  }
  return discarded;
}

}  // namespace muster
