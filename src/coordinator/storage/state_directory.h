#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "coordinator/storage/storage.h"

namespace muster {

// The files `quorum`, `store` and `owner` of a directory, which it makes if need be, tries, and
// holds locked. FailedPrecondition: another coordinator is using it.
absl::StatusOr<std::shared_ptr<Storage>> OpenStateDirectory(const std::string& directory);

}  // namespace muster
