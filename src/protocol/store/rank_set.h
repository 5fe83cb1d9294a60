#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/text.h"

namespace muster::store {

// Some or all of a job's ranks. All of them take no memory.
class RankSet {
 public:
  static RankSet All(int count) { return {{}, count}; }

  // An empty list means all. InvalidArgument: a rank is out of range, or is named twice.
  static absl::StatusOr<RankSet> Of(std::vector<int> ranks, int count);

  int size() const { return size_; }
  int operator[](int index) const { return listed_.empty() ? index : listed_[index]; }
  bool contains(int rank) const;
  const std::vector<int>& listed() const { return listed_; }  // As Of() takes them.
  std::size_t bytes() const { return listed_.size() * sizeof(int); }

  // "ranks 1, 3", of the ranks that `wanted` picks.
  template <typename Predicate>
  std::string Describe(const Predicate& wanted) const {
    std::vector<ReplicaId> ranks;
    for (int i = 0; i < size_; ++i) {
      if (wanted((*this)[i])) ranks.push_back(ReplicaId{(*this)[i]});
    }
    return HumanRanks(ranks);
  }
  std::string Describe() const {
    return Describe([](int /*rank*/) { return true; });
  }

  auto operator<=>(const RankSet&) const = default;

 private:
  RankSet(std::vector<int> listed, int size) : listed_(std::move(listed)), size_(size) {}

  std::vector<int> listed_;  // Ascending; empty for all.
  int size_;
};

}  // namespace muster::store
