#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "muster/data_type.h"

namespace muster {

// One named part of the training state. The memory stays the caller's, and is healed in place.
struct StateBuffer {
  std::string name;
  Array array;
  std::vector<std::int64_t> shape;  // Empty means one dimension.
  bool scalar = false;  // Its one element has no dimensions in a checkpoint's safetensors file.

  // For a part of a tensor that a replica's ranks share: that tensor's shape, and the index of this
  // part's first element. A checkpoint then opens with any number of ranks. Ranks that give the
  // same part say that either copy will do.
  std::vector<std::int64_t> global_shape;
  std::vector<std::int64_t> offset;

  // The CUDA device on which the array lies. Muster copies on a stream of its own, so the device
  // must have finished writing the state whenever the program calls Muster, or save() returns.
  std::optional<int> device;

  // A step may change it before its commit, so a checkpoint or a learner gets a copy from before.
  bool changes_in_step = false;
};

// Everything that a step changes and later steps depend on: weights, optimizer moments, counters.
// Every replica must give the same names, types and shapes, in any order.
using State = std::vector<StateBuffer>;

// Another replica's state, or a checkpoint's.
struct ReceivedState {
  State state;                   // In the order of the names. New memory is aligned to 64 bytes.
  std::shared_ptr<void> memory;  // New memory is valid as long as a copy of this lives.
  std::string checkpoint;        // The path that it was read from. Empty if a replica sent it.
};

// For a state whose parts come and go, as an optimizer's do. Both are called on the training
// thread, inside a call of the Replica or Step. An error from either ends the replica. When a
// signal stops the job during a long step, save() is called once on another thread, before the
// commit.
struct StateCallbacks {
  // The state as of the last commit. Muster uses it only until its own call returns.
  std::function<absl::StatusOr<State>()> save;
  // Makes it this replica's state, so that save() gives the same bytes. It should refuse names,
  // types and shapes that the program cannot have.
  std::function<absl::Status(ReceivedState)> load;
  // False: Muster only reads what save() gives, and load() gets a whole copy in new memory.
  // True: it may be written. A buffer that arrives with the name, type and shape of one that save()
  // gave is received where that one lies, and only the others get new memory. Of buffers that share
  // memory, one is received there. load() gets them all.
  bool in_place = false;
  // True: what save() gives between two steps stays valid and unchanged until the next attempt
  // ends. Muster then sends and writes it while that attempt runs, and otherwise waits or copies.
  bool lasting = false;
  // Optional. It gets the buffers that are about to arrive and have no memory yet, and returns
  // those for which it has some, as on a device. That must last until load() or the next save().
  std::function<absl::StatusOr<State>(const State&)> allocate;
};

}  // namespace muster
