#include "protocol/store/missing_tracker.h"

#include <iterator>

namespace muster::coordination {

MissingTracker::MissingTracker(const NodeSet& nodes, absl::FunctionRef<bool(int)> is_missing) {
  for (int i = 0; i < nodes.size(); ++i) {
    if (is_missing(nodes[i])) unseen_.Insert(nodes[i]);
  }
}

void MissingTracker::Arrive(int node) {
  unseen_.Erase(node);
  withdrawn_.Erase(node);
}

void MissingTracker::Withdraw(int node) { withdrawn_.Insert(node); }

MissingNodes MissingTracker::missing() const {
  MissingNodes unseen = unseen_.First();
  if (unseen.count > 0) return unseen;
  return withdrawn_.First();
}

void MissingTracker::Ranges::Insert(int node) {
  Erase(node);
  ++count_;
  const auto above = last_by_first_.extract(node + 1);
  const int last = above ? above.mapped() : node;
  const auto next = last_by_first_.lower_bound(node);
  if (next != last_by_first_.begin() && std::prev(next)->second == node - 1) {
    std::prev(next)->second = last;
  } else {
    last_by_first_[node] = last;
  }
}

void MissingTracker::Ranges::Erase(int node) {
  const auto next = last_by_first_.upper_bound(node);
  if (next == last_by_first_.begin() || std::prev(next)->second < node) return;
  const int first = std::prev(next)->first;
  const int last = last_by_first_.extract(first).mapped();
  if (first < node) last_by_first_[first] = node - 1;
  if (node < last) last_by_first_[node + 1] = last;
  --count_;
}

MissingNodes MissingTracker::Ranges::First() const {
  MissingNodes nodes = {.count = count_};
  for (const auto& [first, last] : last_by_first_) {
    if (nodes.ranges.size() == MissingNodes::kMaxRanges) break;
    nodes.ranges.emplace_back(first, last);
  }
  return nodes;
}

}  // namespace muster::coordination
