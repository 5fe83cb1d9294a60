#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "protocol/quorum/shares.h"

namespace muster {

// A step with more micro-batches than this keeps none.
inline constexpr std::int64_t kMaxKeptMicroBatches = std::int64_t{1} << 20;

// What a member brings to a quorum in which any goes on with a failed attempt.
struct WorkReport {
  std::int64_t total = 0;  // The step's micro-batches. Zero if this member starts afresh.
  std::vector<std::int64_t> done;
  bool vetoed = false;  // The program wants all to do the step again.
};

// One member's view of which micro-batches count, and which are still to be shared out.
class KeptWork {
 public:
  KeptWork() = default;
  // All members give the same `reports`, in the order of their positions.
  KeptWork(std::span<const WorkReport> reports, int position);

  // Otherwise this member must forget what it has computed, and start the attempt again.
  bool counts_own() const { return counts_own_; }
  // Zero if nothing is kept.
  std::int64_t total() const { return total_; }
  std::int64_t missing() const { return std::ssize(missing_); }
  // Those that this member has kept, and then its `part` of the missing ones.
  std::vector<std::int64_t> ShareWith(Shares::Range part) const;

 private:
  bool counts_own_ = false;
  std::int64_t total_ = 0;
  std::vector<std::int64_t> own_;
  std::vector<std::int64_t> missing_;
};

}  // namespace muster
