#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/state.h"
#include "state/checkpoint/names.h"
#include "state/checkpoint/resharding.h"
#include "state/transfer/snapshot.h"

namespace muster {

class PartWriter;

// One shard's view of a folder of checkpoints, which other processes may read and write meanwhile.
// Thread-safe. Copies share what they have learnt.
class CheckpointFolder {
 public:
  // Creates it, and tries what it can do. InvalidArgument: the message names the cause.
  static absl::StatusOr<CheckpointFolder> Open(const std::string& path, Shard shard, int kept);

  // Those that are complete, damaged or not, the newest first.
  absl::StatusOr<std::vector<CheckpointId>> List() const;

  // Whether it is complete, or else some process is writing a part of it.
  enum class Presence : std::uint8_t { kAbsent, kUnderWay, kThere };
  Presence Find(CheckpointId id) const;

  const std::filesystem::path& path() const { return path_; }
  Shard shard() const { return shard_; }

  std::string PathOf(CheckpointId id) const;  // Its directory.
  std::optional<absl::Time> WrittenAt(CheckpointId id) const;

  // As ReadState(). After an error the memory holds anything. Interruptible.
  //
  // A success means that the job resumes from `id`: the newer checkpoints that are there now will
  // not count among those kept.
  //   DataLoss: damaged or unreadable. The message names the file and the cause.
  //   NotFound: it was pruned meanwhile, so there is a newer one. List() again.
  //   FailedPrecondition: it has a later release's format, or cannot be resharded.
  absl::Status Read(CheckpointId id, Allocate allocate) const;

  // The first has nothing to do with the state, and the second nothing with the storage.
  enum class Phase : std::uint8_t { kPreparing, kHashing, kPlanning, kWriting };
  using Observer = std::function<void(Phase)>;

  // Durable. The part that comes last makes the checkpoint complete, in one step, and then prunes.
  // A failure costs no checkpoint. If a good one with this id is there already, it stays. Gives the
  // bytes of the state that it had to write. Interruptible.
  absl::StatusOr<std::uint64_t> Write(const Part& part, Snapshot& state,
                                      const Observer& observer) const;
  // All of this shard. The other shards must give the same `attempt`.
  absl::Status Write(CheckpointId id, const State& state,
                     std::optional<std::uint64_t> attempt = std::nullopt) const;

  // Removes that checkpoint if it holds another state for this shard, and says if it has.
  bool DiscardIfOther(CheckpointId id, const State& state) const;

 private:
  struct Learnt {
    std::atomic<bool> has_checked_parts = false;
    std::mutex mutex;
    std::set<CheckpointId> damaged;
    std::set<CheckpointId> passed_over;  // They are damaged in some shard, or of another history.
  };

  CheckpointFolder() = default;

  absl::Status TryWriting();
  std::vector<Checkpoint> Copies(CheckpointId id) const;  // The complete ones.
  std::set<CheckpointId> PassedOver() const;
  absl::Status CheckParts(CheckpointId id) const;
  void ReuseUnchanged(CheckpointId id, PartWriter& writer) const;
  absl::Status Publish(const std::filesystem::path& draft, CheckpointId id) const;

  std::filesystem::path path_;
  Shard shard_;
  int kept_ = 1;
  bool renames_ = false;
  bool links_ = false;
  std::shared_ptr<Learnt> learnt_ = std::make_shared<Learnt>();
};

}  // namespace muster
