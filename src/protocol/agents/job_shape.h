#pragma once

#include <algorithm>

#include "base/ids.h"

namespace muster::agents {

// How a job's ranks are laid over its nodes. Either a node has whole replicas, or a replica has
// whole nodes.
struct JobShape {
  int workers = 1;  // Of each node.
  int ranks_per_replica = 1;

  bool is_valid() const { return span() % workers == 0 && span() % ranks_per_replica == 0; }
  bool spans_nodes() const { return ranks_per_replica > workers; }
  int nodes_per_replica() const { return span() / workers; }
  int replicas_per_node() const { return span() / ranks_per_replica; }  // Whole or in part.

  // The replicas that a node has a part in have span() ranks, from FirstReplica().
  int span() const { return std::max(workers, ranks_per_replica); }
  ReplicaId FirstReplica(int node) const { return ReplicaId{FirstNode(node) * workers}; }
  // The first of the nodes that share a replica with this one, or that have this rank's replica.
  int FirstNode(int node) const { return node - node % nodes_per_replica(); }
  int FirstNode(ReplicaId rank) const { return FirstNode(Raw(rank) / workers); }
};

}  // namespace muster::agents
