#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/placement.h"

namespace muster::launch {

// What this node has to run workers on.
struct Devices {
  int cpus = 1;
  int gpus = 0;                     // NVIDIA's.
  bool other_accelerators = false;  // Only their own libraries can count them.

  // By the device files in `folder`, which is all that a container is given, and by the value of
  // CUDA_VISIBLE_DEVICES.
  static Devices Find(const std::string& folder, const std::optional<std::string>& visible);
  static Devices OfThisNode();
};

// How many workers to start without -n: PET_NPROC_PER_NODE, as torchrun reads it.
// InvalidArgument: it is not set, or gives no number on this node.
absl::StatusOr<int> DefaultWorkerCount(const Environment& environment, const Devices& devices);

}  // namespace muster::launch
