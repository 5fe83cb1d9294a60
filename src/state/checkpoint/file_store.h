#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

// Where checkpoints lie: in file systems, or behind URLs. Every error names the path.
namespace muster {

class InputFile {
 public:
  virtual ~InputFile() = default;
  virtual std::uint64_t size() const = 0;
  virtual absl::Status Read(std::uint64_t offset, std::span<std::byte> bytes) = 0;  // All of them.
};

// One that is destroyed before Finish() holds anything, or is not there.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual absl::Status Append(std::span<const std::byte> bytes) = 0;
  virtual absl::Status Finish() = 0;  // Makes it durable. Interruptible.
};

// Thread-safe. A file that cannot be read gives DataLoss, and storage that cannot be reached gives
// Unavailable, so that nobody takes an outage for damage.
class FileStore {
 public:
  using Path = std::filesystem::path;

  struct Entry {
    std::string name;
    bool is_directory = false;
  };

  virtual ~FileStore() = default;

  // In any order. A directory that does not exist has none.
  virtual absl::StatusOr<std::vector<Entry>> List(const Path& directory) = 0;
  // By the storage's clock. Empty if it is not there, and infinite if the storage is out of reach.
  virtual std::optional<absl::Time> Modified(const Path& file) = 0;
  virtual absl::StatusOr<std::unique_ptr<InputFile>> Open(const Path& file) = 0;

  virtual absl::StatusOr<std::unique_ptr<OutputFile>> Create(const Path& file) = 0;  // A new one.
  // Durably, and so that nobody sees a part of it. It may replace a file.
  virtual absl::Status Put(const Path& file, absl::string_view text) = 0;
  // Gives a file a second name, without moving its bytes through this process. Safe to repeat.
  virtual absl::Status Link(const Path& file, const Path& name) = 0;
  virtual void Remove(const Path& file) = 0;

  // Where directories are only a part of the files' names, these have nothing to do.
  virtual absl::Status CreateDirectories(const Path& /*directory*/) { return absl::OkStatus(); }
  virtual absl::Status SyncDirectory(const Path& /*directory*/) { return absl::OkStatus(); }
  virtual void RemoveIfEmpty(const Path& /*directory*/) {}
  // In one step, or not at all. AlreadyExists: `name` holds something.
  virtual absl::Status RenameDirectory(const Path& /*directory*/, const Path& /*name*/) {
    return absl::UnimplementedError("a directory cannot be renamed there");
  }
};

FileStore& LocalFileStore();
// The Python package has one for URLs. It must last as long as the process.
void SetUrlFileStore(FileStore& store);
// The path must have passed ParseStorePath(), or lie below one that has.
FileStore& StoreOf(const std::filesystem::path& path);
// As ParsePathOrUrl(). InvalidArgument: it is a URL, and this process has no storage for those.
absl::StatusOr<std::filesystem::path> ParseStorePath(absl::string_view text);

// A directory whose name has this prefix is made for its user alone, who has not asked for it.
inline constexpr const char* kDefaultFolderPrefix = "muster-checkpoints-";
// Of a file that is about to get its own name.
inline constexpr const char* kNewFilePrefix = ".muster-new-";

// DataLoss: it is longer than `limit`.
absl::StatusOr<std::string> ReadText(const std::filesystem::path& file, std::uint64_t limit);

// Rises whenever this process's reading or writing gets further. Thread-safe.
std::uint64_t FileProgress();
void NoteFileProgress();

// Whole, since its end is what tells one checkpoint from another.
std::string QuotedPath(const std::filesystem::path& path);
// `what`, the path, and the system's text for `error`.
absl::Status FileError(const char* what, const std::filesystem::path& path, int error = errno);
absl::Status DamageError(const std::filesystem::path& path, absl::string_view how);

}  // namespace muster
