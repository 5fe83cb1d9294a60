#pragma once

#include <optional>

#include <absl/status/statusor.h>

#include "coordinator/storage/storage.h"
#include "protocol/quorum/last_quorum.h"

// Format 1: the byte 1, "muster-quorum\n", a muster.v1.StoredState, and the XXH3-64 of all that
// with its most significant byte first.
namespace muster {

// Empty if nothing was stored yet. DataLoss: the record is damaged, and is left as it is.
absl::StatusOr<std::optional<DurableState>> LoadQuorum(Storage& storage);

absl::Status StoreQuorum(Storage& storage, const DurableState& state);

}  // namespace muster
