#pragma once

#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/time/time.h>

#include "protocol/quorum/events.h"

namespace muster::status {

// What a job loses to members that are stuck or slow, although none has failed.
struct Delay {
  std::optional<absl::Time> stuck_since;
  double idle_share = 0;      // Of the members' time, in which they wait for a straggler.
  std::vector<Event> events;  // For each straggler once it has lasted.
};

// It has no clock. Not thread-safe.
class DelayWatch {
 public:
  static constexpr absl::Duration kTimeToReport = absl::Seconds(10);

  Delay Note(absl::Time now, const JobStatus& job);

 private:
  struct Slow {
    absl::Time since;
    absl::Time seen;
    bool reported = false;
  };

  absl::btree_map<ReplicaId, Slow> slow_;
};

}  // namespace muster::status
