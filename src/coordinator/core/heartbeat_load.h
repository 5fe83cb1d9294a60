#pragma once

#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/time.h>

#include "base/log.h"
#include "base/time.h"

namespace muster {

// Says, once, when a job has outgrown its heartbeat timeout. One thread answers all the heartbeats,
// five from each client in each timeout.
class HeartbeatLoad {
 public:
  static constexpr absl::Duration kTimeoutPerClient = absl::Milliseconds(2);

  void Note(std::size_t clients, absl::Duration timeout) {
    if (clients * kTimeoutPerClient <= timeout || std::exchange(warned_, true)) return;
    LogWarning(absl::StrFormat(
        "%d clients are too many for a heartbeat timeout of %s, and healthy ones may be taken for "
        "dead; set --heartbeat-timeout to at least %s for each",
        clients, HumanDuration(timeout), HumanDuration(kTimeoutPerClient)));
  }

 private:
  bool warned_ = false;
};

}  // namespace muster
