#pragma once

#include <absl/time/time.h>

namespace muster {

// While any of these lives, SIGTERM is put off for at most `limit`, and the process then dies of it
// when the last one goes. It does nothing if the program handles or ignores the signal itself.
// Thread-safe.
class TerminationDelay {
 public:
  explicit TerminationDelay(absl::Duration limit);
  TerminationDelay(const TerminationDelay&) = delete;
  TerminationDelay& operator=(const TerminationDelay&) = delete;
  ~TerminationDelay();

  // Whether a SIGTERM is being put off.
  static bool pending();

  // For a language binding: `flush` is called on the dying thread, to write out what it holds.
  static void SetLastAct(void (*flush)());
};

}  // namespace muster
