#include "protocol/quorum/shard_lookups.h"

#include "base/limits.h"

namespace muster {

std::optional<ConnectionId> Inquiries::Add(ConnectionId from, const Inquiry& inquiry) {
  all_[from] = inquiry;
  std::vector<ConnectionId>& held = by_leader_[inquiry.leader];
  held.push_back(from);
  const int most = 2 * (inquiry.ranks_per_replica - 1);
  if (std::ssize(held) > most || std::ssize(all_) > kMaxRanks) return held.front();
  return std::nullopt;
}

void Inquiries::Remove(ConnectionId connection) {
  const auto entry = all_.extract(connection);
  if (!entry) return;
  const auto held = by_leader_.find(entry.mapped().leader);
  std::erase(held->second, connection);
  if (held->second.empty()) by_leader_.erase(held);
}

std::vector<ConnectionId> Inquiries::For(ReplicaId leader) const {
  const auto held = by_leader_.find(leader);
  return held == by_leader_.end() ? std::vector<ConnectionId>() : held->second;
}

}  // namespace muster
