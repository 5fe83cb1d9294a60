#include "protocol/store/rank_set.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

namespace muster::coordination {

absl::StatusOr<NodeSet> NodeSet::Of(std::vector<int> nodes, int count) {
  if (nodes.empty()) return All(count);
  std::ranges::sort(nodes);
  if (nodes.front() < 0 || nodes.back() >= count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no rank %d in a job of %d",
                        nodes.front() < 0 ? nodes.front() : nodes.back(), count));
  }
  if (const auto twice = std::ranges::adjacent_find(nodes); twice != nodes.end()) {
    return absl::InvalidArgumentError(absl::StrFormat("rank %d is named twice", *twice));
  }
  const auto size = static_cast<int>(nodes.size());
  return size == count ? All(count) : NodeSet(std::move(nodes), size);
}

bool NodeSet::contains(int node) const {
  return listed_.empty() ? node >= 0 && node < size_ : std::ranges::binary_search(listed_, node);
}

}  // namespace muster::coordination
