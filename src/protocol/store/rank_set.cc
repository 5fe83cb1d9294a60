#include "protocol/store/rank_set.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

namespace muster::store {

absl::StatusOr<RankSet> RankSet::Of(std::vector<int> ranks, int count) {
  if (ranks.empty()) return All(count);
  std::ranges::sort(ranks);
  if (ranks.front() < 0 || ranks.back() >= count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no rank %d in a job of %d",
                        ranks.front() < 0 ? ranks.front() : ranks.back(), count));
  }
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    return absl::InvalidArgumentError(absl::StrFormat("rank %d is named twice", *twice));
  }
  const auto size = static_cast<int>(ranks.size());
  return size == count ? All(count) : RankSet(std::move(ranks), size);
}

bool RankSet::contains(int rank) const {
  return listed_.empty() ? rank >= 0 && rank < size_ : std::ranges::binary_search(listed_, rank);
}

}  // namespace muster::store
