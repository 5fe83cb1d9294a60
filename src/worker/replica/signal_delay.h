#pragma once

#include <cstdint>

namespace muster {

// While any of these lives, the signals that stop a job are put off, and when the last one goes the
// process gets the first that came. A signal that the program handles or ignores is left alone.
// Thread-safe.
class SignalDelay {
 public:
  struct Options {
    bool int_and_hup = false;             // Beside SIGTERM.
    bool runtime_handles_sigint = false;  // Its handler is then not the program's.
  };

  explicit SignalDelay(const Options& options);
  SignalDelay(const SignalDelay&) = delete;
  SignalDelay& operator=(const SignalDelay&) = delete;
  ~SignalDelay();

  static int pending();  // The signal that is being put off, or zero.
  static void DeliverNow();

  // For a language binding: `flush` is called on the dying thread, to write out what it holds.
  static void SetFlushHook(void (*flush)());
};

// From now on SIGUSR1 is counted, unless the program handles or ignores it. That lasts beyond the
// loop, since the signal would otherwise kill a worker that is saving the result.
void CountCheckpointSignals();
std::uint64_t CheckpointSignals();

bool IsLeftToProgram(int signal);  // None of the above has it.
// As kill() to this process, but the above see it even if a language's runtime blocks it.
void TakeSignal(int signal);

}  // namespace muster
