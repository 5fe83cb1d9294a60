#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "base/posix.h"

namespace muster {

// A hidden file which shows that this process is alive. It is locked, and touched now and then for
// the hosts that do not see the lock, so one that a dead process has left counts for nothing.
class LockFile {
 public:
  static constexpr absl::Duration kMaxSilence = absl::Seconds(30);

  // Its name begins with `prefix` and `label`, which has no underscore.
  static absl::StatusOr<std::unique_ptr<LockFile>> Take(const std::filesystem::path& folder,
                                                        absl::string_view prefix,
                                                        absl::string_view label);
  LockFile(const LockFile&) = delete;
  LockFile& operator=(const LockFile&) = delete;
  ~LockFile();

  const std::filesystem::path& path() const { return path_; }
  absl::Time StorageTime() const;  // By the folder's clock, within a few seconds.

  // Any process's.
  struct Found {
    std::filesystem::path path;
    std::string label;
    bool same_kernel = false;
    std::int64_t taken = 0;  // In microseconds, by its holder's clock.
  };
  static std::vector<Found> List(const std::filesystem::path& folder, absl::string_view prefix);

  enum class Holder : std::uint8_t { kDead, kUnknown, kAlive };
  struct Verdict {
    Holder holder = Holder::kDead;
    absl::Time touched;  // For kUnknown.
  };
  static Verdict Examine(const Found& lock, absl::Time storage_time);

 private:
  LockFile(std::filesystem::path path, UniqueFd file);

  const std::filesystem::path path_;
  const UniqueFd file_;  // Not where files cannot be locked.
  std::jthread toucher_;
};

}  // namespace muster
