#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "state/checkpoint/files.h"
#include "state/checkpoint/manifest.h"
#include "state/checkpoint/parts.h"
#include "state/checkpoint/snapshot.h"

// The contents of a part's two files. Whatever moves data is interruptible. Whatever reads gives
// DataLoss for damage, and FailedPrecondition for a later release's format.
namespace muster {

// A part that is being written, under a hidden name of its own. Its writer holds a lock on the data
// file, and removes a temporary part that it does not publish.
class TempPart {
 public:
  TempPart() = default;
  TempPart(const TempPart&) = delete;
  TempPart& operator=(const TempPart&) = delete;
  ~TempPart();

  absl::Status Begin(const std::filesystem::path& folder, const Part& part);

  // Writes its files, and flushes them.
  absl::Status Fill(const Part& part, Snapshot& state);

  // Renames it. The folder is not flushed. AlreadyExists: `destination` holds something.
  absl::Status Publish(const std::filesystem::path& destination);

 private:
  void Drop();

  std::filesystem::path path_;
  std::optional<OutputFile> data_;
};

// Removes the temporary parts whose writers have died, and tells which parts the others will
// become.
absl::StatusOr<std::vector<Part>> SweepTempParts(const std::filesystem::path& folder);

// Checks all that can be known without reading the data.
absl::StatusOr<Manifest> InspectPart(const std::filesystem::path& folder, const Part& part);

// Reads the data into the manifest's buffers. One that is null is only checked.
absl::Status ReadData(const std::filesystem::path& folder, const Manifest& manifest);

// Whether any buffer of `state` has other bytes than the manifest's of that name.
bool Differs(const Manifest& manifest, const State& state);

}  // namespace muster
