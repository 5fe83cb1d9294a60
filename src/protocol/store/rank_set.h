#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/text.h"

namespace muster::coordination {

// Some or all of a job's nodes. All of them take no memory.
class NodeSet {
 public:
  static NodeSet All(int count) { return {{}, count}; }

  // An empty list means all. InvalidArgument: a node is out of range, or is named twice.
  static absl::StatusOr<NodeSet> Of(std::vector<int> nodes, int count);

  int size() const { return size_; }
  int operator[](int index) const { return listed_.empty() ? index : listed_[index]; }
  bool contains(int node) const;
  const std::vector<int>& listed() const { return listed_; }  // As Of() takes them.
  std::size_t bytes() const { return listed_.size() * sizeof(int); }

  // "ranks 1, 3", of the nodes that `wanted` picks.
  template <typename Predicate>
  std::string Describe(const Predicate& wanted) const {
    std::vector<ReplicaId> ranks;
    for (int i = 0; i < size_; ++i) {
      if (wanted((*this)[i])) ranks.push_back(ReplicaId{(*this)[i]});
    }
    return HumanRanks(ranks);
  }
  std::string Describe() const {
    return Describe([](int /*node*/) { return true; });
  }

  auto operator<=>(const NodeSet&) const = default;

 private:
  NodeSet(std::vector<int> listed, int size) : listed_(std::move(listed)), size_(size) {}

  std::vector<int> listed_;  // Ascending; empty for all.
  int size_;
};

}  // namespace muster::coordination
