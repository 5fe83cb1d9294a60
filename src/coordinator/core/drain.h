#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"

namespace muster {

// All replicas that match any of these are to leave.
struct DrainRequest {
  std::vector<ReplicaId> ranks;  // Any rank of a replica stands for it.
  std::vector<int> nodes;
  std::vector<std::string> hosts;
  std::vector<std::string> names;
  bool force = false;
};

// Those replicas, ascending.
//   NotFound: a part of the request matches none.
//   FailedPrecondition: fewer than `min_replicas` would be left, and it is not forced.
absl::StatusOr<std::vector<ReplicaId>> ChooseToDrain(const DrainRequest& request,
                                                     const JobStatus& job,
                                                     const std::vector<agents::NodeStatus>& hosts,
                                                     int min_replicas);

}  // namespace muster
