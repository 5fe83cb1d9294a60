#include "protocol/store/live_queries.h"

#include <memory>
#include <vector>

#include <absl/strings/str_format.h>

namespace muster::coordination {
namespace {

bool IsLive(const Membership& membership, int node) {
  return membership.node(node).state == NodeState::kConnected;
}

}  // namespace

void LiveQueries::Ask(CallId call, int node, LiveNodes request, const Membership& membership,
                      Outbox& outbox) {
  // Ranks that do not exist count as dead.
  const bool all = request.nodes.empty();
  std::erase_if(request.nodes, [&](int id) { return id < 0 || id >= membership.count(); });
  const bool emptied = !all && request.nodes.empty();
  const absl::StatusOr<NodeSet> nodes = NodeSet::Of(std::move(request.nodes), membership.count());
  if (!nodes.ok()) return outbox.Answer(call, nodes.status());
  if (emptied || !nodes->contains(node)) {
    return outbox.Answer(call,
                         absl::InvalidArgumentError(absl::StrFormat(
                             "rank %d asked which of a set are live, but is not in it", node)));
  }

  const auto query = table_.try_emplace(*nodes).first;
  if (const auto [earlier, is_new] = query->second.asked.try_emplace(node, call); !is_new) {
    outbox.Answer(earlier->second, absl::CancelledError("a later call has replaced this one"));
    calls_.erase(std::exchange(earlier->second, call));
  }
  calls_[call] = {query, node};
  if (query->second.missing) query->second.missing->Arrive(node);
  AnswerIfComplete(query, membership, outbox);
}

bool LiveQueries::Abandon(CallId call) {
  const auto entry = calls_.extract(call);
  if (!entry) return false;
  const auto [query, node] = entry.mapped();
  query->second.asked.erase(node);
  if (query->second.missing) query->second.missing->Withdraw(node);
  if (query->second.asked.empty()) table_.erase(query);
  return true;
}

std::optional<MissingNodes> LiveQueries::MissingFrom(CallId call, const Membership& membership) {
  const auto entry = calls_.find(call);
  if (entry == calls_.end()) return std::nullopt;
  const NodeSet& nodes = entry->second.first->first;
  Query& query = entry->second.first->second;
  if (!query.missing) {
    query.missing.emplace(
        nodes, [&](int node) { return IsLive(membership, node) && !query.asked.contains(node); });
  }
  return query.missing->missing();
}

void LiveQueries::OnDeparture(const Membership::Departure& departure, Outbox& outbox) {
  std::vector<CallId> orphans;
  for (const auto& [nodes, query] : table_) {
    const auto asked = query.asked.find(departure.node);
    if (asked != query.asked.end()) orphans.push_back(asked->second);
  }
  for (const CallId call : orphans) {
    outbox.Answer(call, absl::AbortedError(departure.reason));
    Abandon(call);
  }
}

void LiveQueries::Review(const Membership& membership, Outbox& outbox) {
  for (auto query = table_.begin(); query != table_.end();)
    AnswerIfComplete(query++, membership, outbox);
}

void LiveQueries::AnswerIfComplete(Table::iterator query, const Membership& membership,
                                   Outbox& outbox) {
  auto& [nodes, state] = *query;
  if (std::exchange(state.counted_at, membership.version()) != membership.version()) {
    state.missing.reset();
    state.live = 0;
    for (int i = 0; i < nodes.size(); ++i) state.live += IsLive(membership, nodes[i]) ? 1 : 0;
  }
  if (std::ssize(state.asked) < state.live) return;

  auto live = std::make_shared<std::vector<NodeInfo>>();
  for (const auto& [node, call] : state.asked) live->push_back(membership.node(node));
  for (const auto& [node, call] : state.asked) {
    calls_.erase(call);
    outbox.Answer(call, Reply{.nodes = live});
  }
  table_.erase(query);
}

void LiveQueries::Reset(const absl::Status& why, Outbox& outbox) {
  for (const auto& [call, question] : std::exchange(calls_, {})) outbox.Answer(call, why);
  table_.clear();
}

void LiveQueries::Summarize(const Membership& membership, Summary& summary) const {
  if (table_.empty()) return;
  const auto& entry = *table_.begin();
  summary.waits.push_back(
      absl::StrFormat("waiting for %s to ask who is live", entry.first.Describe([&](int node) {
        return IsLive(membership, node) && !entry.second.asked.contains(node);
      })));
}

}  // namespace muster::coordination
