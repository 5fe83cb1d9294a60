#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "muster/state.h"
#include "state/checkpoint/stored_checkpoint.h"

// Reads checkpoints with no job, and writes nothing there. `path` is a checkpoint, or a folder of
// them. Interruptible.
//   InvalidArgument: there is none.
//   DataLoss: all are damaged.
//   FailedPrecondition: it has a later release's format, cannot be joined, or is too large.
namespace muster {

// Complete or not, the newest first.
absl::StatusOr<std::vector<Checkpoint>> CheckpointsAt(const std::string& path);

// Calls `use` on the newest, and on the one before for as long as that gives DataLoss.
absl::Status UseNewest(const std::string& path,
                       absl::FunctionRef<absl::Status(StoredCheckpoint&)> use);

struct StoredState {
  std::int64_t step = 0;
  ReceivedState contents;
};

// Into new memory, with its shards joined.
absl::StatusOr<StoredState> ReadCheckpoint(const std::string& path);

}  // namespace muster
