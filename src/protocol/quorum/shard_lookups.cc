#include "protocol/quorum/shard_lookups.h"

#include "base/limits.h"

namespace muster {

std::optional<ConnectionId> ShardLookups::Add(ConnectionId from, const LookupRequest& lookup) {
  all_[from] = lookup;
  std::vector<ConnectionId>& held = by_first_rank_[lookup.first_rank];
  held.push_back(from);
  const int most = 2 * (lookup.ranks_per_replica - 1);
  if (std::ssize(held) > most || std::ssize(all_) > kMaxRanks) return held.front();
  return std::nullopt;
}

void ShardLookups::Remove(ConnectionId connection) {
  const auto entry = all_.extract(connection);
  if (!entry) return;
  const auto held = by_first_rank_.find(entry.mapped().first_rank);
  std::erase(held->second, connection);
  if (held->second.empty()) by_first_rank_.erase(held);
}

std::vector<ConnectionId> ShardLookups::For(ReplicaId first_rank) const {
  const auto held = by_first_rank_.find(first_rank);
  return held == by_first_rank_.end() ? std::vector<ConnectionId>() : held->second;
}

}  // namespace muster
