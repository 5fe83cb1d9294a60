#pragma once

#include <functional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/job.h"
#include "worker/bootstrap/peer_addresses.h"

namespace muster {

struct LinkSetting {
  const Placement& placement;
  const PeerAddresses& peers;
  const std::string& token;  // The user's, which may be empty.
  Store store;
  std::function<absl::Status()> health;  // An error ends the attempt. Called on another thread.
};

// Behind Job::NewCommunicator().
absl::StatusOr<Communicator> LinkAllRanks(const LinkSetting& job,
                                          const Job::CommunicatorOptions& options,
                                          std::int64_t& last_round);

}  // namespace muster
