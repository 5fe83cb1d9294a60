#include "protocol/store/live_queries.h"

#include <memory>
#include <vector>

#include <absl/strings/str_format.h>

namespace muster::store {
namespace {

bool IsLive(const Membership& membership, int rank) {
  return membership.rank(rank).state == RankState::kConnected;
}

}  // namespace

void LiveQueries::Ask(CallId call, int rank, LiveRanks request, const Membership& membership,
                      Outbox& outbox) {
  // Ranks that do not exist count as dead.
  const bool all = request.ranks.empty();
  std::erase_if(request.ranks, [&](int id) { return id < 0 || id >= membership.count(); });
  const bool emptied = !all && request.ranks.empty();
  const absl::StatusOr<RankSet> ranks = RankSet::Of(std::move(request.ranks), membership.count());
  if (!ranks.ok()) return outbox.Answer(call, ranks.status());
  if (emptied || !ranks->contains(rank)) {
    return outbox.Answer(call,
                         absl::InvalidArgumentError(absl::StrFormat(
                             "rank %d asked which of a set are live, but is not in it", rank)));
  }

  const auto query = table_.try_emplace(*ranks).first;
  if (const auto [earlier, is_new] = query->second.asked.try_emplace(rank, call); !is_new) {
    outbox.Answer(earlier->second, absl::CancelledError("a later call has replaced this one"));
    calls_.erase(std::exchange(earlier->second, call));
  }
  calls_[call] = {query, rank};
  if (query->second.missing) query->second.missing->Arrive(rank);
  AnswerIfComplete(query, membership, outbox);
}

bool LiveQueries::Abandon(CallId call) {
  const auto entry = calls_.extract(call);
  if (!entry) return false;
  const auto [query, rank] = entry.mapped();
  query->second.asked.erase(rank);
  if (query->second.missing) query->second.missing->Withdraw(rank);
  if (query->second.asked.empty()) table_.erase(query);
  return true;
}

std::optional<MissingRanks> LiveQueries::MissingFrom(CallId call, const Membership& membership) {
  const auto entry = calls_.find(call);
  if (entry == calls_.end()) return std::nullopt;
  const RankSet& ranks = entry->second.first->first;
  Query& query = entry->second.first->second;
  if (!query.missing) {
    query.missing.emplace(
        ranks, [&](int rank) { return IsLive(membership, rank) && !query.asked.contains(rank); });
  }
  return query.missing->missing();
}

void LiveQueries::OnDeparture(const Membership::Departure& departure, Outbox& outbox) {
  std::vector<CallId> orphans;
  for (const auto& [ranks, query] : table_) {
    const auto asked = query.asked.find(departure.rank);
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
  auto& [ranks, state] = *query;
  if (std::exchange(state.counted_at, membership.version()) != membership.version()) {
    state.missing.reset();
    state.live = 0;
    for (int i = 0; i < ranks.size(); ++i) state.live += IsLive(membership, ranks[i]) ? 1 : 0;
  }
  if (std::ssize(state.asked) < state.live) return;

  auto live = std::make_shared<std::vector<RankInfo>>();
  for (const auto& [rank, call] : state.asked) live->push_back(membership.rank(rank));
  for (const auto& [rank, call] : state.asked) {
    calls_.erase(call);
    outbox.Answer(call, Reply{.ranks = live});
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
      absl::StrFormat("waiting for %s to ask who is live", entry.first.Describe([&](int rank) {
        return IsLive(membership, rank) && !entry.second.asked.contains(rank);
      })));
}

}  // namespace muster::store
