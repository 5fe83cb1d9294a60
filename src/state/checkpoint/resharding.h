#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "muster/state.h"
#include "state/checkpoint/stored_checkpoint.h"

// Reads a checkpoint into a state that may be cut into other shards than it was.
//   FailedPrecondition: the checkpoint does not say how. The message names the buffer.
//   Other errors are StoredCheckpoint's.
namespace muster {

// Gets names, types and shapes with null data, in the order of the names. Returns those buffers
// with memory, in any order. Each may have become another part of its tensor.
using Allocate = absl::FunctionRef<absl::StatusOr<State>(const State&)>;

// For one rank of a replica. An error of `allocate` is passed on unchanged.
absl::Status ReadState(StoredCheckpoint& stored, Shard shard, Allocate allocate);

// A buffer of the checkpoint as one process would have it, with no memory.
struct WholeBuffer {
  StateBuffer buffer;
  // Set for one with no global shape that is not the same in all shards. Each has its own then.
  std::optional<int> shard;
};
absl::StatusOr<std::vector<WholeBuffer>> ListWholeBuffers(StoredCheckpoint& stored);

// Each target is filled from the stored shard `nearest` if that has it all, or else from any.
absl::Status ReadBuffers(StoredCheckpoint& stored, const State& targets, int nearest);

}  // namespace muster
