#pragma once

#include <optional>
#include <string>

#include <absl/time/time.h>

#include "launch/options.h"
#include "launch/policy/exit.h"
#include "launch/policy/supervisor_env.h"
#include "protocol/agents/messages.h"

namespace muster::launch {

// This node's dealings with the other nodes of a replica that spans several. It settles when they
// start together, and gives them all the same exit, so that each one's supervisor decides alike.
class ReplicaNodes {
 public:
  // Both must outlive it.
  ReplicaNodes(const RunOptions& options, SupervisorEnv& env) : options_(options), env_(env) {}

  // Empty while the coordinator is out of reach.
  void OnPlan(const std::optional<agents::ReplicaPlan>& plan);

  // Tells the others that this node is ready. Returns whether its ranks are to start now.
  bool AskToStart();
  void Withdraw();
  // `own` is the launch of this node's first rank, or zero. Returns that of the replica's shard 0.
  LaunchId OnStart(LaunchId own);
  void OnExit(const Exit& exit, int blame);  // Of all this node's ranks.

  bool runs() const { return part_.state == agents::ReplicaPart::State::kRunning; }
  bool waits() const { return part_.state == agents::ReplicaPart::State::kReady; }
  bool has_failed_elsewhere() const;
  // From when a node counts as lost to this start. It may only be slow to reach a new coordinator.
  absl::Time lost_at() const;
  // While no ranks run: since when the next start has lacked a node.
  absl::Time absent_since() const { return absent_since_; }
  const agents::ReplicaPlan& plan() const { return plan_; }

  // After OnExit(): the replica's exit, once the other nodes' are known or will not be.
  std::optional<Exit> Outcome() const;
  const Exit& own_exit() const { return own_exit_; }
  absl::Time outcome_due() const;  // At the latest, unless the others still run.

 private:
  bool is_first() const { return options_.first_shard() == 0; }
  bool is_current() const { return plan_.start == part_.start; }
  void Set(agents::ReplicaPart::State state);
  Exit LossOf(int node) const;

  const RunOptions& options_;
  SupervisorEnv& env_;
  agents::ReplicaPart part_;
  Exit own_exit_;
  agents::ReplicaPlan plan_;                        // The last that was heard.
  absl::Time outage_since_ = absl::InfinitePast();  // Without a plan, it cannot number a start.
  absl::Time lost_since_ = absl::InfiniteFuture();
  absl::Time absent_since_ = absl::InfiniteFuture();
};

}  // namespace muster::launch
