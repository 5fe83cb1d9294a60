#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"

namespace muster {

// Those replicas, ascending.
//   NotFound: a part of the request matches none.
//   FailedPrecondition: fewer than `min_replicas` would be left, and it is not forced.
absl::StatusOr<std::vector<ReplicaId>> ChooseToDrain(const agents::DrainRequest& request,
                                                     const JobStatus& job,
                                                     const std::vector<agents::NodeStatus>& hosts,
                                                     int min_replicas);

}  // namespace muster
