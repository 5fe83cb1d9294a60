#pragma once

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>

#include "protocol/store/calls.h"
#include "protocol/store/rank_set.h"

namespace muster::store {

// Who is missing from one wait. A wait makes one when its first call is withdrawn, so that only
// that call walks the ranks.
class MissingTracker {
 public:
  MissingTracker(const RankSet& ranks, absl::FunctionRef<bool(int)> is_missing);

  void Arrive(int rank);
  void Withdraw(int rank);

  // Those that have not come. Those that came and gave up would hide them, and are named only when
  // there is nobody else.
  MissingRanks missing() const;

 private:
  class Ranges {
   public:
    void Insert(int rank);
    void Erase(int rank);
    MissingRanks First() const;

   private:
    absl::btree_map<int, int> last_by_first_;
    int count_ = 0;
  };

  Ranges unseen_;
  Ranges withdrawn_;
};

}  // namespace muster::store
