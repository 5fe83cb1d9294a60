#pragma once

#include <vector>

#include <absl/container/btree_set.h>
#include <absl/status/statusor.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"

namespace muster {

struct ChosenReplicas {
  std::vector<ReplicaId> replicas;  // Ascending.
  // All the nodes of a replica that was named, but only the named node of a replica that has more.
  absl::btree_set<int> nodes;
};

// Those that an operator means. Stacks come from at most 64, with those that are not
// simply training first.
//   NotFound: a part of the request matches none.
//   FailedPrecondition: fewer than `min_replicas` would be left, and it is not forced.
//   FailedPrecondition: one that is to restart has no `muster run`.
absl::StatusOr<ChosenReplicas> ChooseReplicas(const agents::OperatorRequest& request,
                                              const JobStatus& job,
                                              const std::vector<agents::NodeStatus>& hosts,
                                              int min_replicas);

}  // namespace muster
