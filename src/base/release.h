#pragma once

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace muster {

// This build's version, such as "0.1.0".
const char* Release();

// All processes of a job run one release. `peer` is a phrase such as "rank 3".
// FailedPrecondition: `theirs` is another release, or is empty as the peer named none.
absl::Status CheckRelease(absl::string_view peer, absl::string_view theirs);

}  // namespace muster
