#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "protocol/agents/messages.h"

namespace muster::agents {

// What the coordinator knows of one node of a replica.
struct KnownPart {
  int node = 0;
  bool present = false;  // It is in reach, and may yet start workers.
  ReplicaPart part;      // As it last said.
  // Orders the nodes' exits. Of two equal failures, the first is the likelier cause.
  std::uint64_t exit_heard = 0;
  std::string gave_up;
};

// Sums up all the nodes of a replica, in their order. It depends on nothing but their last words,
// so a new coordinator comes to the same plan.
ReplicaPlan PlanReplica(std::span<const KnownPart> nodes);

}  // namespace muster::agents
