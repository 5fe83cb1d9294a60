#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/placement.h"

namespace muster {

inline constexpr std::size_t kMaxSharedTextBytes = 256;

// For a placement with `port_to_be_agreed`: passes a short text, such as a port and a token, from
// the rank that hosts the coordinator to the others. Every rank calls it and gets that rank's
// `text`; the others' is ignored. It may block until all ranks have called it.
// DeadlineExceeded: a rank did not come within `timeout`.
absl::StatusOr<std::string> ShareFromHostingRank(const Placement& placement,
                                                 const Environment& environment,
                                                 const std::string& text, absl::Duration timeout);

}  // namespace muster
