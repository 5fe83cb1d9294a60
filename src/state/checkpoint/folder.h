#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "muster/state.h"
#include "state/checkpoint/parts.h"
#include "state/checkpoint/snapshot.h"

namespace muster {

// One shard's view of a folder of checkpoints, which other processes may read and write meanwhile.
// Thread-safe. Copies share what they have learnt.
class CheckpointFolder {
 public:
  // Creates it, and tries a write there. InvalidArgument: the message names the cause.
  static absl::StatusOr<CheckpointFolder> Open(const std::string& path, Shard shard, int kept);

  // Those of which every shard is there, damaged or not, the newest first.
  // FailedPrecondition: the newest has another number of shards, or a later release's format.
  absl::StatusOr<std::vector<CheckpointId>> List() const;

  // Whether every shard of it is there, or else some process is writing one.
  enum class Presence : std::uint8_t { kAbsent, kUnderWay, kThere };
  Presence Find(CheckpointId id) const;

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t shards() const { return shard_.count; }

  // The directory of this shard's files.
  std::string PathOf(CheckpointId id) const;

  // `allocate` gets names, types and shapes with null data, in the order of the names. It returns
  // the same buffers with memory, in any order; its error is passed on unchanged. After an error
  // that memory holds anything. Interruptible.
  //
  // A success means that the job resumes from `id`: the newer checkpoints that are there now will
  // not count among those kept.
  //   DataLoss: damaged or unreadable. The message names the file and the cause.
  //   NotFound: it was pruned meanwhile, so there is a newer one. List() again.
  //   FailedPrecondition: it has a later release's format.
  absl::Status Read(CheckpointId id,
                    absl::FunctionRef<absl::StatusOr<State>(const State&)> allocate) const;

  // Atomic and durable; then prunes. A failure leaves nothing behind, and costs no checkpoint. If a
  // good one with this id is there already, it stays. Interruptible.
  absl::Status Write(CheckpointId id, Snapshot& state) const;
  absl::Status Write(CheckpointId id, const State& state) const;

  // Removes this shard's part of that checkpoint if it holds another state, and says if it has.
  bool DiscardIfOther(CheckpointId id, const State& state) const;

 private:
  // Checkpoints that are damaged in some shard, or of another history.
  struct PassedOver {
    std::mutex mutex;
    std::set<CheckpointId> ids;
  };

  CheckpointFolder() = default;

  std::filesystem::path path_;
  Shard shard_;
  int kept_ = 1;
  std::shared_ptr<PassedOver> passed_over_ = std::make_shared<PassedOver>();
};

}  // namespace muster
