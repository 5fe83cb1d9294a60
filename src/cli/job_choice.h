#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "cli/command.h"
#include "net/address.h"

// Which job `muster status`, `muster drain` and `muster dashboard` are about.
namespace muster::cli {

struct ChosenJob {
  std::vector<HostPort> addresses;
  std::string token;
  bool is_plain = false;  // Its coordinator is on this host, and takes calls without TLS.
  std::string label;      // Tells it from the user's other jobs on this host.
};

Flag CoordinatorOperand(std::vector<HostPort>& addresses);

// The job at `addresses`, or else at MUSTER_COORDINATOR, or else all of the user's on this host.
// InvalidArgument: there is none.
absl::StatusOr<std::vector<ChosenJob>> ChooseJobs(std::vector<HostPort> addresses);

// InvalidArgument: there are several, which the message lists.
absl::StatusOr<ChosenJob> ChooseJob(std::vector<HostPort> addresses);

}  // namespace muster::cli
