#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include <absl/status/status.h>

namespace muster {

// Says that the program ended its loop early, so that a job which is resumed does not train on from
// there. It is the file stopped.txt in a folder of checkpoints; docs/checkpoints.md has the format.
struct StopRecord {
  std::int64_t step = 0;
  std::int64_t total_steps = 0;

  absl::Status Write(const std::filesystem::path& folder) const;
  static std::optional<StopRecord> Read(const std::filesystem::path& folder);
  static void Remove(const std::filesystem::path& folder);

  bool operator==(const StopRecord&) const = default;
};

}  // namespace muster
