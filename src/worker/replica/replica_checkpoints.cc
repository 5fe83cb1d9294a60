#include "worker/replica/replica_checkpoints.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/path.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "state/checkpoint/file_store.h"
#include "worker/replica/shard_executor.h"

namespace muster {
namespace {

using Notice = local::Message::Kind;
using enum shard::UseDisk::Kind;

// NFS may show an old listing of a folder for so long.
constexpr absl::Duration kLongestCachedListing = absl::Seconds(60);

CheckpointId IdOf(const Version& version) {
  return {.step = version.step, .tag = version.origin + Raw(version.quorum)};
}

// The same for all that have read the checkpoint, so that none of them needs healing.
Version VersionOf(CheckpointId id) { return {.step = id.step, .origin = id.tag}; }

}  // namespace

ReplicaCheckpoints::ReplicaCheckpoints(CheckpointFolder folder, const Options& options,
                                       UseDisk use_disk, const SupervisorLink& supervisor)
    : folder_(std::move(folder)),
      options_(options),
      use_disk_(std::move(use_disk)),
      supervisor_(supervisor),
      plan_(options.plan, MonotonicNow()),
      wait_for_shards_(std::min(options.write_timeout, kLongestCachedListing)) {}

absl::StatusOr<std::optional<Version>> ReplicaCheckpoints::LoadNewest(std::optional<Version> own,
                                                                      std::int64_t total_steps) {
  // A running job may prune checkpoints faster than they are read. It can heal this replica.
  constexpr int kMaxPruned = 3;
  // A job that is ending may write a newer one while this one is read.
  int rereads_left = 2;
  if (own) plan_.NoteStored(own->step);
  bool spoilt = false;
  for (int pruned = 0; pruned < kMaxPruned;) {
    MUSTER_ASSIGN_OR_RETURN(const std::vector<CheckpointId> ids, folder_.List());
    const auto id = std::ranges::find_if(
        ids, [&](auto each) { return std::ranges::count(rejected_, each) == 0; });
    if (id == ids.end()) break;
    if (own && id->step <= own->step) return own;
    const std::string path = Printable(folder_.PathOf(*id));
    if (id->step > total_steps) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the checkpoint %s has %d steps, and the job is to end after %d; ask for "
                          "more steps, or give another directory",
                          path, id->step, total_steps));
    }
    MUSTER_ASSIGN_OR_RETURN(const DiskResult read, use_disk_({kRead, *id}));
    if (read.error.ok()) {
      (spoilt ? LogWarning : LogDebug)(absl::StrFormat(
          "rank %d loaded step %d from the checkpoint %s", options_.rank, id->step, path));
      loaded_ = *id;
      if (const std::optional<absl::Time> written = folder_.WrittenAt(*id)) {
        const absl::Duration age = absl::Now() - *written;
        newest_ = {id->step, MonotonicNow() - std::max(age, absl::ZeroDuration())};
      }
      plan_.NoteStored(id->step);
      own = VersionOf(*id);
      spoilt = false;
      if (rereads_left-- == 0) break;
      continue;
    }
    own.reset();
    spoilt = true;
    rejected_.push_back(*id);
    if (absl::IsNotFound(read.error)) {
      ++pruned;
    } else {
      LogError(absl::StrFormat("rank %d passes over the checkpoint of step %d: %s", options_.rank,
                               id->step, read.error.message()));
    }
  }
  if (spoilt) {
    LogError(absl::StrFormat(
        "rank %d could read no checkpoint, so it needs another replica's state. To start again "
        "from the beginning, move the checkpoints away",
        options_.rank));
  }
  return own;
}

absl::StatusOr<std::optional<Version>> ReplicaCheckpoints::Load(std::optional<Version> own,
                                                                const Version& wanted) {
  const CheckpointId id = IdOf(wanted);
  if (own && own->quorum == QuorumId{} && IdOf(*own) == id) return wanted;
  if (folder_.Find(id) != CheckpointFolder::Presence::kThere) return own;
  MUSTER_ASSIGN_OR_RETURN(const DiskResult read, use_disk_({kRead, id}));
  if (read.error.ok()) return wanted;
  LogError(absl::StrFormat("rank %d cannot read the job's final state: %s", options_.rank,
                           read.error.message()));
  return std::nullopt;
}

std::optional<std::string> ReplicaCheckpoints::SourceOf(const Version& version) const {
  if (loaded_ != IdOf(version)) return std::nullopt;
  return QuotedPath(folder_.PathOf(*loaded_));
}

void ReplicaCheckpoints::NoteNewest() {
  const absl::StatusOr<std::vector<CheckpointId>> ids = folder_.List();
  if (ids.ok() && !ids->empty()) plan_.NoteStored(ids->front().step);
}

absl::Status ReplicaCheckpoints::Lock(std::uint64_t run) {
  if (lock_) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<FolderLock> lock, FolderLock::Take(folder_.path(), run));
  MUSTER_RETURN_IF_ERROR(lock->CheckNoOtherJob());
  lock_ = std::move(lock);
  // It keeps the folder the job's while no worker is running.
  supervisor_.Send({Notice::kFolder, run, folder_.path()});
  return absl::OkStatus();
}

absl::Status ReplicaCheckpoints::Write(const Version& version, Shard writer,
                                       std::uint64_t attempt) {
  expects_shared_ = writer.count > 1;
  expected_ = expects_shared_ ? std::optional(IdOf(version)) : std::nullopt;
  if (expects_shared_) last_shared_ = expected_;
  writing_ = {kWrite, IdOf(version), attempt, writer};
  return use_disk_(*writing_).status();
}

absl::Status ReplicaCheckpoints::WatchOthersWrite(const Version& version, bool is_shared) {
  expected_ = IdOf(version);
  expects_shared_ = is_shared;
  // A program may store a part of its own when save() is called, as DiLoCo does.
  return use_disk_({kWatch, IdOf(version)}).status();
}

void ReplicaCheckpoints::CheckExpected(bool in_new_quorum) {
  using enum CheckpointFolder::Presence;
  // A lone writer that is still a member sees to its own failure.
  if (!expected_ || !(in_new_quorum || expects_shared_)) return;
  const CheckpointFolder::Presence presence = folder_.Find(*expected_);
  if (presence == kUnderWay && in_new_quorum) return;
  expected_.reset();
  if (presence == kThere) {
    if (expects_shared_) plan_.NoteComplete();
  } else if (!expects_shared_) {
    plan_.Request();
  } else if (plan_.NoteIncomplete(in_new_quorum)) {
    LogWarning(absl::StrFormat(
        "the members' shares of a checkpoint have twice not come together in %s, so one member "
        "writes each from now on. To share the work, give all nodes the same storage",
        QuotedPath(folder_.path())));
  }
}

absl::StatusOr<shard::DiskResult> ReplicaCheckpoints::Flush() {
  const std::optional<shard::UseDisk> write = std::exchange(writing_, std::nullopt);
  if (!write) return DiskResult{};
  MUSTER_ASSIGN_OR_RETURN(DiskResult result, use_disk_({kFlush}));
  if (IsStateChanged(result.error)) plan_.Request();
  if (!result.error.ok()) return result;
  if (write->writer.count == 1) result.error = CheckShardsMeet(write->id, absl::ZeroDuration());
  if (result.error.ok()) newest_ = {write->id.step, MonotonicNow()};
  return result;
}

// Any whole checkpoint shows that they do, as it has a part from each.
absl::Status ReplicaCheckpoints::CheckShardsMeet(CheckpointId id, absl::Duration patience) {
  if (folder_.shard().count == 1 || has_seen_all_shards_) return absl::OkStatus();
  unseen_.push_back(id);
  const auto is_there = [&](auto each) {
    return folder_.Find(each) == CheckpointFolder::Presence::kThere;
  };
  const absl::Time deadline =
      MonotonicNow() + (options_.is_default_folder ? absl::ZeroDuration() : patience);
  while (!(has_seen_all_shards_ = std::ranges::any_of(unseen_, is_there)) &&
         MonotonicNow() < deadline) {
    wait_for_shards_ = absl::ZeroDuration();
    MUSTER_RETURN_IF_ERROR(SleepInterruptibly(absl::Milliseconds(100)));
  }
  if (has_seen_all_shards_) return absl::OkStatus();
  const std::string why = absl::StrFormat(
      "step %d has no checkpoint, as the ranks of a replica do not see each other's files in %s. "
      "Give them a checkpoint folder on storage that their nodes share",
      id.step, QuotedPath(folder_.path()));
  LogError(why);
  if (!options_.is_default_folder) return absl::FailedPreconditionError(why);
  // Nobody has asked for these checkpoints, so the job goes on without them.
  unseen_.clear();
  return absl::OkStatus();
}

// It goes by the folder, as an earlier write may have failed, or another member may have made it.
absl::StatusOr<shard::DiskResult> ReplicaCheckpoints::Save(const Version& version, int turns) {
  using enum CheckpointFolder::Presence;
  constexpr absl::Duration kTurn = absl::Milliseconds(250);
  constexpr int kMaxTurns = 8;
  MUSTER_RETURN_IF_ERROR(Flush().status());
  const absl::Time start = MonotonicNow();
  DiskResult result;
  for (auto presence = folder_.Find(IdOf(version)); presence != kThere;
       presence = folder_.Find(IdOf(version))) {
    const absl::Duration waited = MonotonicNow() - start;
    if (waited >=
        (presence == kAbsent ? std::min(turns, kMaxTurns) * kTurn : options_.write_timeout)) {
      MUSTER_ASSIGN_OR_RETURN(result, use_disk_({kWriteNow, IdOf(version), RandomId()}));
      if (result.error.ok()) result.error = CheckShardsMeet(IdOf(version), wait_for_shards_);
      break;
    }
    MUSTER_RETURN_IF_ERROR(SleepInterruptibly(std::max(absl::Milliseconds(5), waited / 10)));
  }
  if (result.error.ok())
    supervisor_.Send({Notice::kSaved, static_cast<std::uint64_t>(version.step)});
  return result;
}

absl::Status ReplicaCheckpoints::SaveShare(const Version& version, Shard writer,
                                           std::uint64_t attempt) {
  MUSTER_RETURN_IF_ERROR(Flush().status());
  const CheckpointId id = IdOf(version);
  if (last_shared_ == id || folder_.Find(id) == CheckpointFolder::Presence::kThere)
    return absl::OkStatus();
  return use_disk_({kWriteNow, id, attempt, writer}).status();
}

// A member with a damaged state may have written it while the others' hashes were missing.
absl::Status ReplicaCheckpoints::ReplaceIfOther(const Version& version) {
  MUSTER_ASSIGN_OR_RETURN(const DiskResult check, use_disk_({kCheck, IdOf(version)}));
  if (check.error.ok()) return absl::OkStatus();
  LogWarning(absl::StrFormat("rank %d writes the checkpoint of step %d anew: %s", options_.rank,
                             version.step, check.error.message()));
  return Save(version, 0).status();
}

absl::Status ReplicaCheckpoints::SaveAnywhere(const Version& version, int turns,
                                              std::uint64_t run) {
  MUSTER_ASSIGN_OR_RETURN(DiskResult result, Save(version, turns));
  if (result.error.ok()) return absl::OkStatus();
  const std::vector<std::string> places = RescueFolders(run, options_.stage);
  for (std::uint32_t place = 0; place < places.size(); ++place) {
    MUSTER_ASSIGN_OR_RETURN(result,
                            use_disk_({kRescue, IdOf(version), RandomId(), {}, place, run}));
    if (!result.error.ok()) continue;
    MUSTER_ASSIGN_OR_RETURN(const std::filesystem::path path, ParseLocalPath(places[place]));
    LogWarning(absl::StrFormat("rank %d has saved step %d in %s instead; move it to %s to resume",
                               options_.rank, version.step, QuotedPath(path.lexically_normal()),
                               QuotedPath(folder_.path())));
    supervisor_.Send({Notice::kRescued, 0, path.lexically_normal()});
    return absl::OkStatus();
  }
  LogError(absl::StrFormat("rank %d could save step %d nowhere else either: %s", options_.rank,
                           version.step, result.error.message()));
  return absl::OkStatus();
}

}  // namespace muster
