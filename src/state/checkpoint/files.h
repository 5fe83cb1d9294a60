#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "base/posix.h"

// Plain files and directories, with errors that name the path.
namespace muster {

// Every failure is DataLoss.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  std::uint64_t size() const { return size_; }
  absl::Status Read(std::span<std::byte> bytes) const;  // The next ones, all of them.
  absl::Status Damaged(absl::string_view how) const;

 private:
  InputFile() = default;

  std::filesystem::path path_;
  UniqueFd fd_;
  std::uint64_t size_ = 0;
};

class OutputFile {
 public:
  // The file must not exist.
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path);

  int fd() const { return fd_.get(); }
  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status Sync();  // Interruptible.

 private:
  OutputFile() = default;

  std::filesystem::path path_;
  UniqueFd fd_;
  std::uint64_t size_ = 0;
  std::uint64_t synced_ = 0;
  std::uint64_t most_unsynced_ = 0;
};

// Rises whenever this process's reading or writing of any of these gets further. Thread-safe.
std::uint64_t FileProgress();

// The same for all processes that share a kernel, and so its locks.
std::string KernelId();

// Whole, since its end is what tells one checkpoint from another.
std::string QuotedPath(const std::filesystem::path& path);

// `what`, the path, and the system's text for `error`.
absl::Status FileError(const char* what, const std::filesystem::path& path, int error = errno);

// Makes a file that must not exist, and flushes it.
absl::Status WriteNewFile(const std::filesystem::path& path, absl::string_view text);

absl::Status SyncDirectory(const std::filesystem::path& path);

// With its parents, durably. ResourceExhausted: the disk is full.
// One whose name has this prefix is made for its user alone, who has not asked for it.
inline constexpr const char* kDefaultFolderPrefix = "muster-checkpoints-";
absl::Status CreateDirectories(const std::filesystem::path& path);

}  // namespace muster
