#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "quorum/options.h"

namespace muster::launch {

inline constexpr int kMaxWorkers = 1024;

enum class DrillKind : std::uint8_t { kNone, kKill, kStop };

struct DrillOptions {
  DrillKind kind = DrillKind::kNone;
  absl::Duration interval = absl::Seconds(5);
  std::uint64_t seed = 0;
};

struct RunOptions {
  std::vector<std::string> command;
  QuorumOptions quorum;             // `expected_replicas` is the number of processes.
  std::optional<int> max_restarts;  // Of any one replica.
  int ranks_per_replica = 1;
  // From a request to stop until SIGKILL.
  absl::Duration grace_period = absl::Seconds(10);
  DrillOptions drill;

  int replicas() const { return quorum.expected_replicas / ranks_per_replica; }
};

}  // namespace muster::launch
