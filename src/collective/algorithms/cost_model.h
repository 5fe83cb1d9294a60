#pragma once

#include <cstddef>
#include <optional>

#include "collective/algorithms/tuning.h"
#include "collective/transport/frame.h"
#include "muster/communicator.h"

// Chooses each call's algorithm. It is a pure function of what all ranks agree on, so all choose
// alike. docs/collective-algorithms.md states it.
namespace muster {

// What the model knows of the ranks that make a call.
struct Topology {
  int ranks = 1;
  LinkKind link_kind = LinkKind::kSharedMemory;
  int hosts = 1;         // Sets of ranks that share memory.
  int largest_host = 1;  // In ranks.
  double crowding = 1;   // Ranks for each processor, on the machine where that is most; at least 1.
};

struct Task {
  // One of kAllreduce, kReduce, kReduceScatter, kAllgather, kBroadcast, kGather, kScatter,
  // kAllToAll and kBarrier.
  Operation operation = Operation::kBarrier;
  std::size_t bytes = 0;  // Of the longer array.
  bool any_order = false;
  bool widens = false;  // Its partial results are twice as long as its elements.

  bool operator==(const Task&) const = default;
};

// In nanoseconds. Empty if the algorithm cannot do the task.
std::optional<double> Cost(const Topology& topology, const Task& task, Algorithm algorithm);

// `preferred` if it can do the task, and otherwise the cheapest.
Algorithm Choose(const Topology& topology, const Task& task, Algorithm preferred);

}  // namespace muster
