#pragma once

#include <cstdint>
#include <functional>
#include <memory>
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
  // ends. Muster then sends it to a newcomer from where it lies, and otherwise from a copy.
  bool lasting = false;
};

}  // namespace muster
