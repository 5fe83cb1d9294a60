#pragma once

#include <cstddef>
#include <vector>

#include <absl/status/status.h>

#include "cli/bench/workload.h"
#include "muster/communicator.h"

namespace muster::cli {

struct Bench {
  BenchCase what;  // Its size is each of `sizes` in turn.
  int ranks = 2;
  std::vector<std::size_t> sizes;  // In bytes.
  Transport transport = Transport::kAuto;
  bool json = false;
};

// Forks the ranks, so the process must have no other thread. Prints a line for each size.
absl::Status Run(const Bench& bench);

}  // namespace muster::cli
