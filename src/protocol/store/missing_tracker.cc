#include "protocol/store/missing_tracker.h"

#include <iterator>

namespace muster::store {

MissingTracker::MissingTracker(const RankSet& ranks, absl::FunctionRef<bool(int)> is_missing) {
  for (int i = 0; i < ranks.size(); ++i) {
    if (is_missing(ranks[i])) unseen_.Insert(ranks[i]);
  }
}

void MissingTracker::Arrive(int rank) {
  unseen_.Erase(rank);
  withdrawn_.Erase(rank);
}

void MissingTracker::Withdraw(int rank) { withdrawn_.Insert(rank); }

MissingRanks MissingTracker::missing() const {
  MissingRanks unseen = unseen_.First();
  if (unseen.count > 0) return unseen;
  return withdrawn_.First();
}

void MissingTracker::Ranges::Insert(int rank) {
  Erase(rank);
  ++count_;
  const auto above = last_by_first_.extract(rank + 1);
  const int last = above ? above.mapped() : rank;
  const auto next = last_by_first_.lower_bound(rank);
  if (next != last_by_first_.begin() && std::prev(next)->second == rank - 1) {
    std::prev(next)->second = last;
  } else {
    last_by_first_[rank] = last;
  }
}

void MissingTracker::Ranges::Erase(int rank) {
  const auto next = last_by_first_.upper_bound(rank);
  if (next == last_by_first_.begin() || std::prev(next)->second < rank) return;
  const int first = std::prev(next)->first;
  const int last = last_by_first_.extract(first).mapped();
  if (first < rank) last_by_first_[first] = rank - 1;
  if (rank < last) last_by_first_[rank + 1] = last;
  --count_;
}

MissingRanks MissingTracker::Ranges::First() const {
  MissingRanks ranks = {.count = count_};
  for (const auto& [first, last] : last_by_first_) {
    if (ranks.ranges.size() == MissingRanks::kMaxRanges) break;
    ranks.ranges.emplace_back(first, last);
  }
  return ranks;
}

}  // namespace muster::store
