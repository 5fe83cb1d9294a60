#pragma once

#include <chrono>

namespace muster {

// Decides how a rank that has nothing to do passes the time: it spins, then yields its core, then
// sleeps. It learns from its own yields whether the core is shared, and with what.
class SpinWait {
 public:
  // Call when something has moved.
  void Reset() { rounds_ = 0; }

  bool core_is_shared() const { return core_is_shared_; }

  // Lets a moment pass before the next look at the links. False once it is time to sleep.
  // `awaits_other_cores`: no rank that it waits for would get this one.
  bool Pause(bool awaits_other_cores);

 private:
  using Clock = std::chrono::steady_clock;

  int rounds_ = 0;
  Clock::time_point began_;
  bool core_is_shared_ = false;
  Clock::time_point no_yields_until_;
};

}  // namespace muster
