// Storage in file systems, which may be networked or mounted from an object store.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <system_error>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/interrupt.h"
#include "base/memory.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "state/checkpoint/file_store.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// A flush cannot be interrupted and shows no progress, so each takes little.
constexpr std::uint64_t kBytesPerFlush = std::uint64_t{16} << 20U;
constexpr auto kFuseMagic = 0x65735546;

absl::Status Unreadable(const fs::path& path, int error) {
  return absl::DataLossError(FileError("cannot read", path, error).message());
}

class LocalInput final : public InputFile {
 public:
  LocalInput(fs::path path, UniqueFd fd, std::uint64_t size)
      : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

  std::uint64_t size() const override { return size_; }

  absl::Status Read(std::uint64_t offset, std::span<std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t size = pread(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      NoteFileProgress();
      if (size == 0) return DamageError(path_, "it is cut short");
      if (size < 0 && errno != EINTR) return Unreadable(path_, errno);
      if (size < 0) continue;
      bytes = bytes.subspan(static_cast<std::size_t>(size));
      offset += size;
    }
    return absl::OkStatus();
  }

 private:
  fs::path path_;
  UniqueFd fd_;
  std::uint64_t size_;
};

class LocalOutput final : public OutputFile {
 public:
  LocalOutput(fs::path path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}

  absl::Status Append(std::span<const std::byte> bytes) override {
    size_ += bytes.size();
    // The kernel's own answer would be SIGXFSZ, which ends the process.
    rlimit limit = {};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_ > limit.rlim_cur)
      return FileError("cannot write", path_, EFBIG);
    const int error =
        WriteAll(fd_.get(), {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    if (error != 0) return FileError("cannot write", path_, error);
    NoteFileProgress();
    if (size_ - flushed_ < std::max(kBytesPerFlush, most_unflushed_)) return absl::OkStatus();
    if (most_unflushed_ > 0) return Flush();
    // What is not yet on disk takes memory, which counts against the process's limit.
    most_unflushed_ = std::max(kBytesPerFlush, AvailableMemory() / 8);
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    MUSTER_RETURN_IF_ERROR(Flush());
    if (fsync(fd_.get()) != 0) return FileError("cannot write", path_);
    fd_.Reset();  // A mounted object store shows the file only now.
    return absl::OkStatus();
  }

 private:
  // Not by fsync(), after which a mounted object store takes no more.
  absl::Status Flush() {
    constexpr unsigned kWriteAndWait =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    for (; size_ - flushed_ > kBytesPerFlush; flushed_ += kBytesPerFlush, NoteFileProgress()) {
      MUSTER_RETURN_IF_ERROR(CheckInterrupt());
      const auto offset = static_cast<off_t>(flushed_);
      const bool flushed = sync_file_range(fd_.get(), offset, kBytesPerFlush, kWriteAndWait) == 0;
      // Any other error means that the call is not to be had here, and fsync() then does it all.
      if (!flushed && (errno == EIO || errno == ENOSPC || errno == EDQUOT))
        return FileError("cannot write", path_);
    }
    return absl::OkStatus();
  }

  fs::path path_;
  UniqueFd fd_;
  std::uint64_t size_ = 0;
  std::uint64_t flushed_ = 0;
  std::uint64_t most_unflushed_ = 0;
};

class FileSystem final : public FileStore {
 public:
  absl::StatusOr<std::vector<Entry>> List(const Path& directory) override {
    std::vector<Entry> entries;
    std::error_code error;
    for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      std::error_code gone;
      entries.push_back({entry->path().filename(), entry->is_directory(gone)});
    }
    if (!error || error == std::errc::no_such_file_or_directory) return entries;
    return FileError("cannot list", directory, error.value());
  }

  std::optional<absl::Time> Modified(const Path& file) override {
    struct stat status = {};
    if (stat(file.c_str(), &status) != 0) return std::nullopt;
    return absl::TimeFromTimespec(status.st_mtim);
  }

  absl::StatusOr<std::unique_ptr<InputFile>> Open(const Path& file) override {
    // Without O_NONBLOCK, a pipe in the file's place would never open.
    UniqueFd fd(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status = {};
    if (!fd.valid() || fstat(fd.get(), &status) != 0) return Unreadable(file, errno);
    if (!S_ISREG(status.st_mode)) return DamageError(file, "it is not a plain file");
    return std::make_unique<LocalInput>(file, std::move(fd), status.st_size);
  }

  absl::StatusOr<std::unique_ptr<OutputFile>> Create(const Path& file) override {
    UniqueFd fd(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!fd.valid()) return FileError("cannot write", file);
    return std::make_unique<LocalOutput>(file, std::move(fd));
  }

  absl::Status Put(const Path& file, absl::string_view text) override {
    const Path temporary = file.parent_path() / (kNewFilePrefix + RandomToken());
    const absl::Cleanup remove = [&] { Remove(temporary); };
    MUSTER_RETURN_IF_ERROR(WriteNew(temporary, text));
    if (std::rename(temporary.c_str(), file.c_str()) == 0) return absl::OkStatus();
    if (errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM)
      return FileError("cannot write", file);
    // What cannot rename a file is an object store, which shows none before it is whole.
    Remove(file);
    return WriteNew(file, text);
  }

  absl::Status Link(const Path& file, const Path& name) override {
    if (link(file.c_str(), name.c_str()) == 0 || errno == EEXIST) return absl::OkStatus();
    return FileError("cannot link to", file);
  }

  void Remove(const Path& file) override { unlink(file.c_str()); }

  absl::Status CreateDirectories(const Path& directory) override {
    Path made;
    for (const Path& name : directory) {
      const Path parent = made;
      made /= name;
      if (std::error_code unused; fs::is_directory(made, unused)) continue;
      const bool is_default = made.filename().native().starts_with(kDefaultFolderPrefix);
      if (mkdir(made.c_str(), is_default ? 0700 : 0777) != 0) {
        if (errno == EEXIST)
          continue;  // Another rank's work, or a file that the next call trips on.
        return FileError("cannot create", made);
      }
      // A parent that may be written but not read cannot be flushed, and is no reason to refuse.
      SyncDirectory(parent).IgnoreError();
    }
    return absl::OkStatus();
  }

  absl::Status SyncDirectory(const Path& directory) override {
    const UniqueFd fd(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // These are from a file system that has no such call, as some networked ones do.
    if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL || errno == ENOSYS))
      return absl::OkStatus();
    return FileError("cannot flush", directory);
  }

  void RemoveIfEmpty(const Path& directory) override { rmdir(directory.c_str()); }

  absl::Status RenameDirectory(const Path& directory, const Path& name) override {
    // A mounted object store may well succeed, by copying one file after another.
    if (struct statfs type = {}; statfs(directory.c_str(), &type) == 0 && type.f_type == kFuseMagic)
      return FileStore::RenameDirectory(directory, name);
    if (std::rename(directory.c_str(), name.c_str()) == 0) return absl::OkStatus();
    return FileError("cannot rename a folder to", name, errno == ENOTEMPTY ? EEXIST : errno);
  }

 private:
  absl::Status WriteNew(const Path& file, absl::string_view text) {
    MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, Create(file));
    MUSTER_RETURN_IF_ERROR(output->Append(std::as_bytes(std::span(text))));
    return output->Finish();
  }
};

}  // namespace

FileStore& LocalFileStore() {
  static auto* const store = new FileSystem;
  return *store;
}

}  // namespace muster
