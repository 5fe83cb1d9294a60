#pragma once

#include <optional>
#include <vector>

#include <absl/container/btree_map.h>

#include "protocol/quorum/messages.h"

namespace muster {

// The connections of the followers that are looking for their leaders.
class Inquiries {
 public:
  // Returns a connection that must go to make room. A leader may have two for each of its
  // followers, as that of a lost host stays open, and then the oldest goes.
  std::optional<ConnectionId> Add(ConnectionId from, const Inquiry& inquiry);
  void Remove(ConnectionId connection);

  std::vector<ConnectionId> For(ReplicaId leader) const;
  const absl::btree_map<ConnectionId, Inquiry>& all() const { return all_; }

 private:
  absl::btree_map<ConnectionId, Inquiry> all_;
  absl::btree_map<ReplicaId, std::vector<ConnectionId>> by_leader_;  // Oldest first.
};

}  // namespace muster
