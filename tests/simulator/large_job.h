#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace muster::sim {

// What one turn in a large job's life cost its coordinator.
struct Phase {
  std::string name;
  absl::Duration work;        // Real time inside the QuorumMachine.
  std::int64_t messages = 0;  // That it sent, other than answers to heartbeats.
  std::int64_t records = 0;   // Of members, in its announcements.
};

// Runs the state machines of a job of `members`, with no links between them. The job starts, loses
// a member, takes it back, has half of its members leave, and has the rest die at once. An error
// says which promise was broken.
absl::StatusOr<std::vector<Phase>> SimulateLargeJob(int members);

}  // namespace muster::sim
