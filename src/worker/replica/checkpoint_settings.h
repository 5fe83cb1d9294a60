#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "muster/replica.h"

namespace muster {

// Where a replica's checkpoints go.
struct CheckpointRoot {
  std::string path;         // Absolute. Empty for nowhere.
  bool is_default = false;  // It is the one that `muster run` has provided.
};

// The environment's word counts only for a replica that `follows_launcher`: it is meant for the
// job, and not for others that the program may run by itself. InvalidArgument: it is no local path.
absl::StatusOr<CheckpointRoot> ChooseCheckpointRoot(const Replica::Options& options,
                                                    bool follows_launcher, bool supervised);

// Where a state may go that cannot be written to its own folder, best first.
std::vector<std::string> RescueFolders(std::uint64_t run, int stage);

}  // namespace muster
