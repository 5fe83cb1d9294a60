#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"
#include "protocol/status/recovery_tracker.h"
#include "protocol/store/options.h"

namespace muster::status {

// A replica that the coordinator's Lighthouse knows.
struct TorchftReplica {
  std::string name;
  std::int64_t step = 0;
  bool in_quorum = false;
};

// All that a coordinator tells of its job: to `muster status`, the dashboard and Prometheus.
struct Report {
  bool standalone = false;
  JobStatus job;
  store::Summary store;
  std::vector<agents::NodeStatus> hosts;
  std::string hosts_waiting;
  std::vector<TorchftReplica> torchft;
  Progress progress;
  absl::Duration heartbeat_timeout;
  std::uint64_t term = 0;  // Of an elected coordinator.

  const absl::Status& failure() const { return job.failure.ok() ? store.failure : job.failure; }
};

bool IsWorking(const ReplicaStatus& replica);  // It shares the work, and has timed a step.

struct Straggler {
  ReplicaId replica = {};
  double slowdown = 0;  // Its own time for a step, over the median member's.
};

// The members that take at least one and a half times as long as the median one, slowest first.
std::vector<Straggler> Stragglers(const JobStatus& job);

// A sentence for each thing that holds the job up.
std::vector<std::string> Waits(const Report& report);

// Such as " of 100". Empty if the program has yet to say, or stops when it sees fit.
std::string OfTotal(const JobStatus& job);

}  // namespace muster::status
