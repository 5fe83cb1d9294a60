#pragma once

#include <cstddef>
#include <vector>

#include <absl/status/statusor.h>

#include "collective/group.h"

namespace muster {

// Within a call: every rank's length, and then its bytes. Memory grows with what has arrived, not
// with what was announced.
absl::StatusOr<std::vector<std::vector<std::byte>>> AllgatherBytes(Group& group, ConstBytes own);

}  // namespace muster
