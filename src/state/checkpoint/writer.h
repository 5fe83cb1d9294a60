#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "muster/state.h"
#include "state/checkpoint/folder.h"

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

  // The caller may change the state once this returns. It is written from where it lies, and only
  // a small state, or a slow disk with memory to spare, makes this copy what is left. While busy()
  // this first waits. An interrupt ends the write.
  enum class Copy : bool { kNever, kIfQuicker };
  void Start(CheckpointId id, const State& state, Copy copy = Copy::kIfQuicker);

  // What the last whole write took from training: the wait in Start(), and its share of the cores.
  absl::Duration cost() const;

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
