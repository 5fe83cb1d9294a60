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

// The operand of the commands that ask a coordinator, and then its addresses.
Flag CoordinatorOperand(std::vector<HostPort>& addresses);
absl::StatusOr<std::vector<HostPort>> CoordinatorsOrDefault(std::vector<HostPort> addresses);

}  // namespace muster::cli
