#include "state/checkpoint/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/interrupt.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

// A flush cannot be interrupted and shows no progress, so each takes little.
constexpr std::uint64_t kBytesPerFlush = std::uint64_t{16} << 20U;

std::atomic<std::uint64_t> progress = 0;

absl::Status Unreadable(const std::filesystem::path& path, int error) {
  return absl::DataLossError(FileError("cannot read", path, error).message());
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  InputFile file;
  file.path_ = path;
  // Without O_NONBLOCK, a pipe in the file's place would never open.
  file.fd_.Reset(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!file.fd_.valid() || fstat(file.fd_.get(), &status) != 0) return Unreadable(path, errno);
  if (!S_ISREG(status.st_mode)) return file.Damaged("it is not a plain file");
  file.size_ = static_cast<std::uint64_t>(status.st_size);
  return file;
}

absl::Status InputFile::Read(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t size = read(fd_.get(), bytes.data(), bytes.size());
    ++progress;
    if (size == 0) return Damaged("it is cut short");
    if (size < 0 && errno != EINTR) return Unreadable(path_, errno);
    if (size > 0) bytes = bytes.subspan(static_cast<std::size_t>(size));
  }
  return absl::OkStatus();
}

absl::Status InputFile::Damaged(absl::string_view how) const {
  return absl::DataLossError(absl::StrCat(QuotedPath(path_), " is damaged: ", how));
}

absl::StatusOr<OutputFile> OutputFile::Create(const std::filesystem::path& path) {
  OutputFile file;
  file.path_ = path;
  file.fd_.Reset(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.fd_.valid()) return FileError("cannot write", path);
  return file;
}

absl::Status OutputFile::Append(std::span<const std::byte> bytes) {
  size_ += bytes.size();
  // The kernel's own answer would be SIGXFSZ, which ends the process.
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_ > limit.rlim_cur)
    return FileError("cannot write", path_, EFBIG);
  const int error =
      WriteAll(fd_.get(), {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  if (error != 0) return FileError("cannot write", path_, error);
  ++progress;
  if (size_ - synced_ < std::max(kBytesPerFlush, most_unsynced_)) return absl::OkStatus();
  if (most_unsynced_ > 0) return Sync();
  // What is not yet on disk takes memory, which counts against the process's limit.
  most_unsynced_ = std::max(kBytesPerFlush, AvailableMemory() / 8);
  return absl::OkStatus();
}

absl::Status OutputFile::Sync() {
  constexpr unsigned kWriteAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  for (; size_ - synced_ > kBytesPerFlush; synced_ += kBytesPerFlush, ++progress) {
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    const bool flushed =
        sync_file_range(fd_.get(), static_cast<off_t>(synced_), kBytesPerFlush, kWriteAndWait) == 0;
    // Any other error means that the call is not to be had here, and fsync() then does it all.
    if (!flushed && (errno == EIO || errno == ENOSPC || errno == EDQUOT))
      return FileError("cannot write", path_);
  }
  synced_ = size_;
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : FileError("cannot write", path_);
}

std::uint64_t FileProgress() { return progress; }

std::string KernelId() {
  std::array<char, 64> boot = {};
  const UniqueFd fd(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  const bool known = read(fd.get(), boot.data(), boot.size()) > 0;
  return absl::StrFormat("%016x", known ? XXH3_64bits(boot.data(), boot.size()) : RandomId());
}

std::string QuotedPath(const std::filesystem::path& path) {
  return absl::StrCat("\"", Printable(path.native()), "\"");
}

absl::Status FileError(const char* what, const std::filesystem::path& path, int error) {
  return ErrnoError(absl::StrCat(what, " ", QuotedPath(path)), error);
}

absl::Status WriteNewFile(const std::filesystem::path& path, absl::string_view text) {
  MUSTER_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  MUSTER_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(text))));
  return file.Sync();
}

absl::Status SyncDirectory(const std::filesystem::path& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL is from a file system that has no such call, as some networked ones do.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return FileError("cannot flush", path);
}

absl::Status CreateDirectories(const std::filesystem::path& path) {
  std::filesystem::path made;
  for (const std::filesystem::path& name : path) {
    const std::filesystem::path parent = made;
    made /= name;
    if (std::error_code unused; std::filesystem::is_directory(made, unused)) continue;
    const bool is_default = made.filename().native().starts_with(kDefaultFolderPrefix);
    if (mkdir(made.c_str(), is_default ? 0700 : 0777) != 0) {
      if (errno == EEXIST) continue;  // Another rank's work, or a file that the next call trips on.
      return FileError("cannot create", made);
    }
    // A parent that may be written but not read cannot be flushed, and is no reason to refuse.
    SyncDirectory(parent).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace muster
