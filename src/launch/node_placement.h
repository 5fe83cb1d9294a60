#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/posix.h"
#include "muster/placement.h"
#include "net/address.h"

namespace muster::launch {

// What the flags of `muster run` say of the job's nodes.
struct NodeOptions {
  std::optional<int> nodes;
  std::optional<int> node;
  std::string coordinator;  // A list of addresses, or ":port" to keep the launcher's host.
  std::optional<HostPort> bind;
  bool elected = false;  // With --etcd.
};

// Where one `muster run` stands among them.
struct NodePlacement {
  int node = 0;                           // Negative if the coordinator is to choose.
  int nodes = 1;                          // Zero if it is to say.
  std::vector<HostPort> coordinators;     // What this node dials. None if it is a job by itself.
  UniqueFd listener;                      // If this node runs a coordinator.
  std::optional<HostPort> own_candidate;  // Which of `coordinators` that is, in an election.
  bool is_alone = false;                  // Neither a flag nor a launcher has named other nodes.
  bool is_private = false;                // Its port is one of loopback that nobody else knows.
  std::string token;
  std::string token_file;            // As Token::own_file.
  std::string job;                   // For a Credential.
  std::optional<std::string> owner;  // As in ServerOptions.
  std::string job_id;                // If the coordinator's address was derived from it.
  std::vector<std::string> warnings;
};

// By the rules of docs/cluster.md. InvalidArgument: the message names the flag or variable.
absl::StatusOr<NodePlacement> FindNodePlacement(const NodeOptions& options,
                                                const Environment& environment);

}  // namespace muster::launch
