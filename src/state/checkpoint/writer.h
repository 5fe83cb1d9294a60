#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "state/checkpoint/folder.h"
#include "state/state_image.h"

namespace muster {

// Writes one part at a time in the background, from where the state lies, and logs how each went.
// For one thread at a time. In a forked child it writes nothing, and may be destroyed.
class CheckpointWriter {
 public:
  explicit CheckpointWriter(CheckpointFolder folder);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();  // Ends a write under way, which then leaves nothing behind.

  bool busy() const;

  // The state must stay as it is until Detach(), which is expected `within` that time. Whatever the
  // storage will not have taken by then is copied ahead, if there is memory to spare. While busy()
  // this first waits.
  void Start(const Part& part, const StateImage& state, absl::Duration within);

  bool reads_state() const;
  // Copies what is left, or with no memory for that waits for the storage. An interrupt ends the
  // write.
  void Detach();

  // What the last whole write took from training: the waits for it, and its share of the cores.
  absl::Duration cost() const;

  // For the write under way. Gives the last one's result, or OK if there was none. Interruptible,
  // and the write then goes on. IsStateChanged() is true if the program did not keep the rule
  // above, and from then on Start() detaches at once.
  absl::Status Wait();

 private:
  struct Impl;
  bool forked() const;

  std::uint32_t generation_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
