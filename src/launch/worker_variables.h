#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/ids.h"
#include "launch/node_placement.h"
#include "launch/options.h"
#include "net/address.h"

namespace muster::launch {

// What differs from one start of a worker to another.
struct WorkerStart {
  ReplicaId rank = {};
  int restarts = 0;
  std::optional<HostPort> master;  // Where the first rank of its torch world may listen.
  bool terminal = false;
  std::string supervisor;  // The address of its channel.
  std::string job_folder;
};

// Whether workers get OMP_NUM_THREADS=1, as under torchrun. Otherwise each of several would start
// a thread for every core.
bool LimitsThreads(const RunOptions& options);

// Muster's variables and torchrun's. An empty value removes one that would be inherited.
std::map<std::string, std::string> WorkerVariables(const RunOptions& options,
                                                   const NodePlacement& placement,
                                                   const WorkerStart& start);

}  // namespace muster::launch
