#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/store/calls.h"

namespace muster::store {

// What must outlive a restart of the service: one event's changes, or a part of the whole state.
// Its fields take effect in their order.
struct Record {
  // Stored from the moment that all ranks have registered. Until then they register again.
  struct Job {
    int ranks = 0;
    absl::Status failure;
    Phase phase;
  };

  struct Rank {
    RankInfo info;
    absl::Duration heartbeat_timeout;
    std::uint64_t generation = 0;  // This and the next are as in Membership.
    int stages_begun = 0;
  };

  // As of its last round that is over. The ranks come to an open one again.
  struct Series {
    std::string id;
    std::optional<std::vector<int>> ranks;
    std::int64_t counter = 0;
    absl::Status result;
    absl::btree_map<std::int64_t, absl::Status> failures;
    std::int64_t known_from = 0;
    std::uint64_t generation = 0;  // This and the next are as in Barriers.
    int stages_finished = 0;
  };

  // A write or a LiveRanks that took effect, and whose answer may not have arrived.
  struct Receipt {
    Caller caller;
    RequestId request_id;
    std::int64_t number = 0;  // The reply's, as are `ranks`.
    std::shared_ptr<const std::vector<RankInfo>> ranks;
  };

  std::uint64_t identity = 0;  // Of the stored state, if not zero.
  bool afresh = false;         // Ranks, barriers and receipts are forgotten.
  std::optional<Job> job;
  std::vector<Incarnation> replaced;
  std::vector<Rank> ranks;
  std::vector<Series> barriers;
  std::optional<Delete> erased;
  std::vector<Entry> written;
  std::vector<Receipt> receipts;

  bool empty() const {
    return identity == 0 && !afresh && !job && replaced.empty() && ranks.empty() &&
           barriers.empty() && !erased && written.empty() && receipts.empty();
  }
};

}  // namespace muster::store
