#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/time/time.h>

#include "protocol/store/calls.h"

namespace muster::store {

// Restarted ranks' calls of barriers, which wait until it is known what round they are for.
class HeldCalls {
 public:
  struct Call {
    std::string barrier;
    int rank = 0;
    std::int64_t counter = 0;
    absl::Duration timeout;
    absl::Time deadline;
  };
  using Key = std::pair<int, CallId>;  // The rank comes first.
  using Keys = absl::btree_set<Key>;

  void Add(CallId id, Call call) {
    by_barrier_[call.barrier].emplace(call.rank, id);
    by_rank_.emplace(call.rank, id);
    by_deadline_.emplace(call.deadline, id);
    calls_.emplace(id, std::move(call));
  }

  // It must be here.
  Call Take(CallId id) {
    Call call = std::move(calls_.extract(id).mapped());
    const auto barrier = by_barrier_.find(call.barrier);
    barrier->second.erase({call.rank, id});
    if (barrier->second.empty()) by_barrier_.erase(barrier);
    by_rank_.erase({call.rank, id});
    by_deadline_.erase({call.deadline, id});
    return call;
  }

  bool contains(CallId id) const { return calls_.contains(id); }
  std::size_t size() const { return calls_.size(); }
  const std::map<std::string, Keys>& by_barrier() const { return by_barrier_; }

  std::optional<CallId> AnyOf(int rank) const {
    const auto first = by_rank_.lower_bound({rank, CallId{}});
    if (first == by_rank_.end() || first->first != rank) return std::nullopt;
    return first->second;
  }

  absl::Time next_deadline() const {
    return by_deadline_.empty() ? absl::InfiniteFuture() : by_deadline_.begin()->first;
  }
  CallId next_to_expire() const { return by_deadline_.begin()->second; }

 private:
  absl::btree_map<CallId, Call> calls_;
  std::map<std::string, Keys> by_barrier_;
  Keys by_rank_;
  absl::btree_set<std::pair<absl::Time, CallId>> by_deadline_;
};

}  // namespace muster::store
