#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>

#include "muster/torchft.h"

namespace muster::torchft {

// What a quorum means for one rank of one replica: its place, and who heals from whom.
// `group_rank` must not be negative. NotFound: the replica is not in the quorum.
absl::StatusOr<QuorumResult> Assign(const Quorum& quorum, const std::string& replica_id,
                                    std::int64_t group_rank, bool init_sync);

}  // namespace muster::torchft
