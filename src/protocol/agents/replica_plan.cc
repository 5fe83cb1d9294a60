#include "protocol/agents/replica_plan.h"

#include <algorithm>
#include <utility>

namespace muster::agents {

ReplicaPlan PlanReplica(std::span<const KnownPart> nodes) {
  using enum ReplicaPart::State;
  ReplicaPlan plan;
  for (const KnownPart& node : nodes) {
    if (node.present) plan.start = std::max(plan.start, node.part.start);
  }
  if (const ReplicaPart& first = nodes.front().part; first.start == plan.start) {
    plan.launch = first.launch;
    plan.master = first.master;
    plan.first_succeeded = first.exit && !first.exit->failed();
  }
  plan.ready = std::ranges::all_of(nodes, [&](const KnownPart& node) {
    return node.present && node.part.start == plan.start && node.part.state == kReady;
  });

  const KnownPart* cause = nullptr;
  for (const KnownPart& node : nodes) {
    const ReplicaPart& part = node.part;
    if (!node.present) plan.absent.push_back(node.node);
    if (!node.present && plan.gave_up.empty()) plan.gave_up = node.gave_up;
    const bool has_ended = part.start == plan.start && part.exit;
    // One that was ready begins as soon as it hears of this start.
    const bool runs =
        part.start == plan.start
            ? part.state == kRunning
            : part.start == plan.start - 1 && part.state == kReady && plan.launch != LaunchId{};
    if (node.present && runs) {
      plan.running = true;
    } else if (!has_ended) {
      plan.lost.push_back(node.node);
    } else if (part.exit->failed() &&
               (cause == nullptr || std::pair(part.exit->blame, cause->exit_heard) >
                                        std::pair(cause->part.exit->blame, node.exit_heard))) {
      cause = &node;
    }
  }
  if (cause != nullptr) plan.failure = cause->part.exit;
  return plan;
}

}  // namespace muster::agents
