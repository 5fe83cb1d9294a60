#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "protocol/quorum/version.h"
#include "state/checkpoint/folder.h"
#include "state/checkpoint/folder_lock.h"
#include "worker/replica/checkpoint_plan.h"
#include "worker/replica/shard_messages.h"
#include "worker/replica/supervisor_link.h"

namespace muster {

// Reads and writes a whole replica's checkpoints, by its first shard's commands to all its ranks.
// An error that is returned ends the replica.
class ReplicaCheckpoints {
 public:
  using DiskResult = shard::DiskResult;
  using UseDisk = std::function<absl::StatusOr<DiskResult>(const shard::UseDisk&)>;

  struct Options {
    int rank = 0;
    int stage = 0;
    absl::Duration write_timeout;  // For another member's write that is under way.
    CheckpointPlan::Options plan;
    bool is_default_folder = false;
  };

  // `supervisor` must outlive it.
  ReplicaCheckpoints(CheckpointFolder folder, const Options& options, UseDisk use_disk,
                     const SupervisorLink& supervisor);

  const CheckpointFolder& folder() const { return folder_; }
  CheckpointPlan& plan() { return plan_; }

  // Reads the newest checkpoint that is whole, unless `own` is as far. Returns what the state then
  // is: nothing if a damaged checkpoint has spoilt it.
  absl::StatusOr<std::optional<Version>> LoadNewest(std::optional<Version> own,
                                                    std::int64_t total_steps);
  // The same for that of `wanted` alone.
  absl::StatusOr<std::optional<Version>> Load(std::optional<Version> own, const Version& wanted);
  // Where the state came from, if it is a checkpoint's.
  std::optional<std::string> SourceOf(const Version& version) const;

  // In place of reading one: the plan then knows how far the folder is.
  void NoteNewest();
  // The last that this replica has read or written.
  struct Newest {
    std::int64_t step = 0;
    absl::Time written;  // By MonotonicNow().
  };
  const std::optional<Newest>& newest() const { return newest_; }

  // Safe to repeat. AlreadyExists: another job has the folder.
  absl::Status Lock(std::uint64_t run);
  void Unlock() { lock_.reset(); }

  // In the background. Several writers must give the same `attempt`.
  absl::Status Write(const Version& version, Shard writer, std::uint64_t attempt);
  absl::Status WatchOthersWrite(const Version& version, bool is_shared);
  // Asks for another if that has not come. Without a new quorum, no member is still writing.
  void CheckExpected(bool in_new_quorum);
  bool writing() const { return writing_.has_value(); }
  // Waits for this replica's write. Gives the error of one that failed.
  absl::StatusOr<DiskResult> Flush();

  // Returns once `version` has a checkpoint, or else gives the error of the write. So many `turns`
  // of other members come first. Interruptible.
  absl::StatusOr<DiskResult> Save(const Version& version, int turns);
  // Returns once this writer's share is written, or has failed.
  absl::Status SaveShare(const Version& version, Shard writer, std::uint64_t attempt);
  absl::Status ReplaceIfOther(const Version& version);  // For a state that members agree on.
  // The same, but for a state that would otherwise be lost it tries other places too.
  absl::Status SaveAnywhere(const Version& version, int turns, std::uint64_t run);

 private:
  absl::Status CheckShardsMeet(CheckpointId id, absl::Duration patience);

  const CheckpointFolder folder_;
  const Options options_;
  const UseDisk use_disk_;
  const SupervisorLink& supervisor_;
  CheckpointPlan plan_;
  absl::Duration wait_for_shards_;  // At a write that is waited for, and only once.
  std::unique_ptr<FolderLock> lock_;
  std::vector<CheckpointId> rejected_;
  std::optional<CheckpointId> loaded_;
  std::optional<CheckpointId> expected_;
  bool expects_shared_ = false;
  std::optional<shard::UseDisk> writing_;
  std::optional<CheckpointId> last_shared_;
  bool has_seen_all_shards_ = false;
  std::vector<CheckpointId> unseen_;  // Written until then.
  std::optional<Newest> newest_;
};

}  // namespace muster
