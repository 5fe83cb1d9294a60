// The part of FleetMachine that tells each host of the events that concern it.

#include <algorithm>
#include <utility>

#include "base/variants.h"
#include "protocol/agents/agent_machine.h"

namespace muster::fleet {
namespace {

// The one replica that an event is about, if no other host needs it.
std::optional<ReplicaId> SubjectOf(const Event& event) {
  if (IsOneOf<event::Benched>(event)) return std::nullopt;
  return std::visit(
      [](const auto& which) -> std::optional<ReplicaId> {
        if constexpr (requires { which.replica; }) return which.replica;
        return std::nullopt;
      },
      event);
}

}  // namespace

// Without the other hosts' ranks, so that a quorum costs each host no more in a larger job.
std::optional<Event> FleetMachine::ShareOf(const Event& event, int node) const {
  if (IsOneOf<event::Recovered, event::Draining, event::Restarting>(event)) return std::nullopt;
  const auto* formed = std::get_if<event::QuorumFormed>(&event);
  if (formed == nullptr) return event;
  const auto own = [&](const std::vector<ReplicaId>& ranks) {
    return std::vector(std::ranges::lower_bound(ranks, FirstRank(node)),
                       std::ranges::lower_bound(ranks, FirstRank(node + 1)));
  };
  return event::QuorumFormed{formed->quorum,       formed->step,        own(formed->members),
                             own(formed->healing), own(formed->spares), formed->stage,
                             formed->fresh};
}

Effects FleetMachine::Spread(const std::vector<Event>& events) {
  if (connections_.empty()) return {};
  absl::btree_map<int, std::vector<Event>> shares;
  for (const Event& event : events) {
    const auto* commit = std::get_if<event::Committed>(&event);
    const bool first_commit =
        commit != nullptr && std::exchange(committed_, commit->quorum) != commit->quorum;
    if (const std::optional<ReplicaId> subject = SubjectOf(event); subject && !first_commit) {
      shares[NodeOf(*subject)].push_back(event);
      continue;
    }
    // Only the first host logs these, or each would have a line for every other.
    if (IsOneOf<event::HostChanged>(event)) {
      shares[connections_.begin()->second].push_back(event);
      continue;
    }
    for (const auto& [connection, node] : connections_) {
      if (std::optional<Event> share = ShareOf(event, node))
        shares[node].push_back(*std::move(share));
    }
  }
  for (auto& [node, share] : shares) {
    const auto host = hosts_.find(node);
    if (host == hosts_.end() || !host->second.connection) continue;
    for (Event& event : share)
      effects_.send.emplace_back(*host->second.connection, std::move(event));
    Brief(node, host->second);
  }
  return End();
}

}  // namespace muster::fleet
