#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>

#include "muster/state.h"

namespace muster {

struct StoredState {
  std::int64_t step = 0;
  ReceivedState contents;
};

// Reads a checkpoint into new memory, with no job, and writes nothing. `path` is a checkpoint, or a
// folder of them, of which it takes the newest that is not damaged. Interruptible.
//   InvalidArgument: there is none, or it is in shards.
//   DataLoss: all are damaged.
//   FailedPrecondition: it has a later release's format, or does not fit in memory.
absl::StatusOr<StoredState> ReadCheckpoint(const std::string& path);

}  // namespace muster
