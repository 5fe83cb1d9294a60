#pragma once

#include <memory>

#include <absl/status/status.h>
#include <absl/time/time.h>

namespace muster {

// Calls that run on a communicator's own thread. Their arrays are in use until they are done. A
// Work may outlive its communicator, and several threads may wait for it.
class [[nodiscard]] Work {
 public:
  Work(Work&&) noexcept;
  Work& operator=(Work&&) noexcept;
  ~Work();  // Waits, so that no array is freed while it is in use.

  bool done() const;

  // The calls' result. An interrupt (see InterruptScope) aborts the communicator.
  absl::Status Wait() const;

  // Whether it was done in time. The calls go on if not, and also after an interrupt.
  bool WaitFor(absl::Duration timeout) const;

  // For Muster's own use.
  class State;
  explicit Work(std::shared_ptr<State> state);

 private:
  std::shared_ptr<State> state_;
};

}  // namespace muster
