#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "state/checkpoint/manifest.h"
#include "state/checkpoint/parts.h"
#include "state/checkpoint/snapshot.h"
#include "state/checkpoint/temp_part.h"

// The contents of a part's two files. Whatever moves data is interruptible. Whatever reads gives
// DataLoss for damage, and FailedPrecondition for a later release's format.
namespace muster {

// Fills the temporary part, and flushes its files.
absl::Status WritePart(const Part& part, Snapshot& state, TempPart& temp_part);

// Checks all that can be known without reading the data.
absl::StatusOr<Manifest> InspectPart(const std::filesystem::path& folder, const Part& part);

// Reads the data into the manifest's buffers. One that is null is only checked.
absl::Status ReadData(const std::filesystem::path& folder, const Manifest& manifest);

}  // namespace muster
