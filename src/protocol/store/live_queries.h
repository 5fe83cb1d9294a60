#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include <absl/container/btree_map.h>

#include "protocol/store/calls.h"
#include "protocol/store/membership.h"
#include "protocol/store/missing_tracker.h"
#include "protocol/store/outbox.h"
#include "protocol/store/rank_set.h"

namespace muster::store {

// Tells the live ranks of a set who they are, once all of them have asked.
class LiveQueries {
 public:
  // The caller is a connected rank.
  void Ask(CallId call, int rank, LiveRanks request, const Membership& membership, Outbox& outbox);
  bool Abandon(CallId call);
  // Empty if the call is not waiting here.
  std::optional<MissingRanks> MissingFrom(CallId call, const Membership& membership);
  void OnDeparture(const Membership::Departure& departure, Outbox& outbox);

  // Call after each change of membership, and after its departures.
  void Review(const Membership& membership, Outbox& outbox);

  void Reset(const absl::Status& why, Outbox& outbox);  // Ends them all.

  void Summarize(const Membership& membership, Summary& summary) const;

 private:
  struct Query {
    absl::btree_map<int, CallId> asked;
    int live = 0;
    std::int64_t counted_at = -1;  // The membership's version when `live` was counted.
    std::optional<MissingTracker> missing;
  };
  using Table = std::map<RankSet, Query>;  // Its iterators last.

  void AnswerIfComplete(Table::iterator query, const Membership& membership, Outbox& outbox);

  Table table_;
  absl::btree_map<CallId, std::pair<Table::iterator, int>> calls_;
};

}  // namespace muster::store
