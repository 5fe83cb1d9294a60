#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <stop_token>
#include <thread>

#include <absl/status/statusor.h>

#include "base/posix.h"

namespace muster {

// Marks a folder of checkpoints as a live job's, for as long as this process keeps it. Any number
// of a job's processes may have one each. It is a hidden file that is locked, and touched now and
// then for the hosts that do not see the lock, so one that a dead job has left counts for nothing.
class FolderLock {
 public:
  // `run` tells the job from others.
  static absl::StatusOr<std::unique_ptr<FolderLock>> Take(const std::filesystem::path& folder,
                                                          std::uint64_t run);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  // It may take half a minute to tell that a job on another host is dead. Interruptible.
  //   AlreadyExists: another job has the folder.
  absl::Status CheckNoOtherJob() const;

 private:
  FolderLock(std::filesystem::path path, std::uint64_t run, UniqueFd file);
  void KeepFresh(const std::stop_token& stop) const;

  const std::filesystem::path path_;
  const std::uint64_t run_;
  const UniqueFd file_;
  std::jthread thread_;
};

}  // namespace muster
