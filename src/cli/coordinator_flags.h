#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "cli/command.h"
#include "coordinator/server/coordinator_daemon.h"
#include "net/address.h"

namespace muster::cli {

// The flags of `run` and `serve` that set the quorum's rules.
void AddQuorumFlags(std::vector<Flag>& flags, QuorumOptions& options);

// Those of `run` and `serve` that say where the coordinator keeps its state, and whom it admits.
void AddDaemonFlags(std::vector<Flag>& flags, CoordinatorDaemon::Options& options);

}  // namespace muster::cli
