#pragma once

#include <map>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "muster/state.h"

namespace muster {

// Memory for a state that is about to arrive, from a peer or a checkpoint: the program's own where
// that fits, and else new.
class ReceiveBuffers {
 public:
  using Allocator = decltype(StateCallbacks::allocate);

  // Offers the program's buffers, whose shapes are filled in. Those of `fixed` share no memory.
  // Those of `lent` may, and one that overlaps another that is on offer is left out.
  ReceiveBuffers(const State& fixed, State lent, Allocator allocator = nullptr);

  // Gives each buffer of `layout` its memory. One that gets the program's becomes the part of its
  // tensor that the program has. New memory is zero, and stays available with whatever is put in
  // it, for as long as each later layout has its buffer.
  //   FailedPrecondition: the new memory would be more than this host has.
  absl::StatusOr<State> Allocate(State layout);

  // What keeps the new memory.
  std::shared_ptr<void> memory() const;

 private:
  struct Slot {
    StateBuffer buffer;
    std::shared_ptr<void> memory;  // Null for the program's.
  };

  const Slot* Find(const StateBuffer& buffer) const;
  absl::Status AskProgram(const State& layout);

  std::map<std::string, Slot> slots_;
  Allocator allocator_;
};

}  // namespace muster
