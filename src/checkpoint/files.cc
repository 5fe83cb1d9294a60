#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

// A flush cannot be interrupted, so little is left for any one of them.
constexpr std::uint64_t kMaxUnsyncedBytes = std::uint64_t{128} << 20U;

absl::Status Unreadable(const std::filesystem::path& path, int error) {
  return absl::DataLossError(ErrnoError("cannot read " + QuotedPath(path), error).message());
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
  if (!file.fd_.valid()) return file.Failed(errno);
  return file;
}

absl::Status OutputFile::Append(std::span<const std::byte> bytes) {
  size_ += bytes.size();
  // The kernel's own answer would be SIGXFSZ, which ends the process.
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_ > limit.rlim_cur) return Failed(EFBIG);
  while (!bytes.empty()) {
    const ssize_t size = write(fd_.get(), bytes.data(), bytes.size());
    if (size < 0 && errno != EINTR) return Failed(errno);
    if (size > 0) bytes = bytes.subspan(static_cast<std::size_t>(size));
  }
  return size_ - synced_ < kMaxUnsyncedBytes ? absl::OkStatus() : Sync();
}

absl::Status OutputFile::Sync() {
  synced_ = size_;
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : Failed(errno);
}

absl::Status OutputFile::Failed(int error) const {
  return ErrnoError("cannot write " + QuotedPath(path_), error);
}

std::string QuotedPath(const std::filesystem::path& path) {
  return absl::StrCat("\"", Printable(path.native()), "\"");
}

absl::Status SyncDirectory(const std::filesystem::path& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL is from a file system that has no such call, as some networked ones do.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  const int error = errno;
  return ErrnoError("cannot flush " + QuotedPath(path), error);
}

absl::Status CreateDirectories(const std::filesystem::path& path) {
  std::filesystem::path made;
  for (const std::filesystem::path& name : path) {
    const std::filesystem::path parent = made;
    made /= name;
    if (std::error_code unused; std::filesystem::is_directory(made, unused)) continue;
    if (mkdir(made.c_str(), 0777) != 0) {
      const int error = errno;
      if (error == EEXIST) continue;  // Another rank's work, or a file that the next call trips on.
      return ErrnoError("cannot create " + QuotedPath(made), error);
    }
    // A parent that may be written but not read cannot be flushed, and is no reason to refuse.
    SyncDirectory(parent).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace muster
