#pragma once

#include <csignal>
#include <optional>
#include <span>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"

namespace muster::launch {

// Delivers signals through a descriptor. Open it before any thread starts: it blocks the signals
// for good, and only threads that start later inherit that. SIGPIPE and SIGXFSZ are blocked too,
// so that a write to a closed pipe, or beyond `ulimit -f`, only fails.
class SignalReader {
 public:
  // SIGHUP is left out if it is ignored, as under nohup.
  static absl::StatusOr<SignalReader> Open(std::span<const int> signals);

  int fd() const { return fd_.get(); }
  std::optional<int> Next(absl::Time deadline = absl::InfinitePast());  // Waits until then.

 private:
  explicit SignalReader(UniqueFd fd) : fd_(std::move(fd)) {}
  UniqueFd fd_;
};

bool IsIgnored(int signal);

inline bool EndsTheJob(int signal) {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

}  // namespace muster::launch
