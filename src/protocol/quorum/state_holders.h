#pragma once

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include <absl/functional/function_ref.h>

#include "base/limits.h"
#include "protocol/quorum/replica_table.h"

namespace muster {

// The lowest and the highest replica that hold the state. Every agent and newcomer asks for them,
// so a search goes on from where the last one ended. It must be told of whoever may have become a
// holder, but not of those that have ceased to be.
class StateHolders {
 public:
  using Holds = absl::FunctionRef<bool(ReplicaId, const ReplicaRecord&)>;

  void Include(ReplicaId replica) {
    first_ = std::min(first_, replica);
    last_ = std::max(last_, replica);
  }

  void IncludeAll() { *this = {}; }

  std::optional<std::pair<ReplicaId, ReplicaId>> Find(const ReplicaTable& replica_table,
                                                      Holds holds) {
    const auto& all = replica_table.processes();
    auto first = all.lower_bound(first_);
    while (first != all.end() && first->first <= last_ && !holds(first->first, first->second)) {
      ++first;
    }
    if (first == all.end() || first->first > last_) {
      first_ = ReplicaId{kMaxRanks};
      last_ = ReplicaId{-1};
      return std::nullopt;
    }
    auto last = std::prev(all.upper_bound(last_));
    while (!holds(last->first, last->second)) --last;
    first_ = first->first;
    last_ = last->first;
    return std::pair(first_, last_);
  }

 private:
  ReplicaId first_ = {};
  ReplicaId last_ = ReplicaId{kMaxRanks};
};

}  // namespace muster
