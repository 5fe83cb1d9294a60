#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "base/ids.h"
#include "protocol/agents/job_shape.h"
#include "protocol/quorum/options.h"

namespace muster::launch {

enum class DrillKind : std::uint8_t { kNone, kKill, kStop };

struct DrillOptions {
  DrillKind kind = DrillKind::kNone;
  absl::Duration interval = absl::Seconds(5);
  std::uint64_t seed = 0;
};

struct RunOptions {
  static constexpr int kDefaultRestartsOfAll = 3;

  std::vector<std::string> command;
  int workers = 0;  // Processes on this node.
  QuorumOptions quorum;
  std::optional<int> max_restarts;  // Of any one replica, or of all together.
  bool restart_all = false;
  int ranks_per_replica = 1;
  // From a request to stop until SIGKILL.
  absl::Duration grace_period = absl::Seconds(10);
  // For the coordinator to answer, and for the other nodes to come.
  absl::Duration start_timeout = absl::Minutes(10);
  std::string log_dir;
  bool tag_output = false;
  bool standby = true;
  std::string checkpoint_dir;  // For a program that names none.
  DrillOptions drill;

  // This node's place, once the coordinator has confirmed it.
  int node = 0;
  int nodes = 1;

  agents::JobShape shape() const { return {workers, ranks_per_replica}; }
  int replicas() const { return shape().replicas_per_node(); }
  int first_rank() const { return node * workers; }
  int first_replica() const { return Raw(shape().FirstReplica(node)); }
  int first_shard() const { return first_rank() - first_replica(); }
  int local_shards() const { return workers / replicas(); }  // Of each replica.
  int world_size() const { return std::max(nodes * workers, first_replica() + shape().span()); }
  bool has_other_nodes() const { return world_size() > workers; }
  bool has_replicas_elsewhere() const { return world_size() > shape().span(); }
  // Whether this node has a part in that rank's replica.
  bool owns(ReplicaId rank) const {
    return Raw(rank) >= first_replica() && ReplicaOf(rank) < replicas();
  }
  int LocalRank(ReplicaId rank) const { return Raw(rank) - first_rank(); }
  // Its index among this node's.
  int ReplicaOf(ReplicaId rank) const { return (Raw(rank) - first_replica()) / ranks_per_replica; }
};

}  // namespace muster::launch
