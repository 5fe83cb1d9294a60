#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>

#include "checkpoint/folder.h"
#include "muster/state.h"

namespace muster {

// Writes one checkpoint at a time in the background, and logs how each went. For one thread's use.
// In a forked child it writes nothing, and may be destroyed.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(CheckpointFolder folder);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();  // Ends a write under way, which then leaves nothing behind.

  bool busy() const;

  // Copies the state, so the caller may change it once this returns. The memory for the copy is
  // kept for the next. While busy() this first waits, and starts nothing if it is interrupted.
  void Start(CheckpointId id, const State& state);

  // For the write under way. Gives the last one's result, or OK if there was none. Interruptible,
  // and the write then goes on.
  absl::Status Wait();

 private:
  struct Impl;
  bool forked() const;

  std::uint32_t generation_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
