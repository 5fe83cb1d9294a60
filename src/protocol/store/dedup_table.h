#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <absl/container/btree_map.h>

#include "protocol/store/record.h"

namespace muster::store {

// Each rank's writes whose answers it may still lack.
class DedupTable {
 public:
  static constexpr std::size_t kMostPerRank = 16'384;

  void Add(const Record::Receipt& receipt);
  // The answer that this write has had, if it has taken effect.
  std::optional<Reply> Find(const Caller& caller, const RequestId& request_id,
                            const Request& write) const;
  void Snapshot(Record& record) const;

 private:
  struct RankEntries {
    Incarnation incarnation = {};
    absl::btree_map<std::uint64_t, Record::Receipt> receipts;  // By request id.
    std::uint64_t oldest = 0;  // The client will send no earlier one again.
  };

  absl::btree_map<int, RankEntries> by_rank_;
};

}  // namespace muster::store
