#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"

namespace muster {

// Those that an operator means, ascending. Stacks come from at most 64, with those that are not
// simply training first.
//   NotFound: a part of the request matches none.
//   FailedPrecondition: fewer than `min_replicas` would be left, and it is not forced.
//   FailedPrecondition: one that is to restart has no `muster run`.
absl::StatusOr<std::vector<ReplicaId>> ChooseReplicas(const agents::OperatorRequest& request,
                                                      const JobStatus& job,
                                                      const std::vector<agents::NodeStatus>& hosts,
                                                      int min_replicas);

}  // namespace muster
