#pragma once

#include <optional>
#include <vector>

#include <absl/container/btree_map.h>

#include "protocol/quorum/messages.h"

namespace muster {

// The connections of the shards that are looking for their replica's first.
class ShardLookups {
 public:
  // Returns a connection that must go to make room. A first shard may have two for each of its
  // other shards, as that of a lost node stays open, and then the oldest goes.
  std::optional<ConnectionId> Add(ConnectionId from, const LookupRequest& lookup);
  void Remove(ConnectionId connection);

  std::vector<ConnectionId> For(ReplicaId first_rank) const;
  const absl::btree_map<ConnectionId, LookupRequest>& all() const { return all_; }

 private:
  absl::btree_map<ConnectionId, LookupRequest> all_;
  absl::btree_map<ReplicaId, std::vector<ConnectionId>> by_first_rank_;  // Oldest first.
};

}  // namespace muster
