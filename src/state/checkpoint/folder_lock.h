#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "state/checkpoint/lock_file.h"

namespace muster {

// Marks a folder of checkpoints as a live job's, for as long as this process keeps it. Any number
// of a job's processes may have one each.
class FolderLock {
 public:
  // `run` tells the job from others.
  static absl::StatusOr<std::unique_ptr<FolderLock>> Take(const std::filesystem::path& folder,
                                                          std::uint64_t run);

  // It may take half a minute to tell that a job on another host is dead. Interruptible.
  //   AlreadyExists: another job has the folder.
  absl::Status CheckNoOtherJob() const;

 private:
  FolderLock() = default;

  std::string run_;
  std::unique_ptr<LockFile> file_;
};

}  // namespace muster
