#include "coordinator/storage/state_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/ids.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr std::array kNames = {"quorum", "store", "owner"};
// Far above a million members, and above the largest store with the changes since its snapshot.
constexpr std::array kMaxBytes = {std::size_t{64} << 20U, std::size_t{32} << 30U,
                                  std::size_t{64} << 10U};

class StateDirectory final : public Storage {
 public:
  StateDirectory(std::filesystem::path path, UniqueFd directory, UniqueFd lock)
      : path_(std::move(path)), directory_(std::move(directory)), lock_(std::move(lock)) {}

  absl::StatusOr<std::optional<std::string>> Read(Part part) override {
    const std::string context = "cannot read " + NameOf(part);
    const UniqueFd fd(openat(directory_.get(), kNames[Raw(part)], O_RDONLY | O_CLOEXEC));
    if (!fd.valid() && errno == ENOENT) return std::nullopt;
    if (!fd.valid()) return ErrnoError(context);
    MUSTER_ASSIGN_OR_RETURN(std::string bytes, ReadAll(fd.get(), kMaxBytes[Raw(part)], context));
    return bytes;
  }

  absl::Status Replace(Part part, absl::string_view bytes) override {
    const int directory = directory_.get();
    const char* const name = kNames[Raw(part)];
    const std::string temporary = std::string(name) + ".new";
    UniqueFd fd(
        openat(directory, temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
    if (!fd.valid() || WriteAll(fd.get(), bytes) != 0 || fsync(fd.get()) != 0 ||
        renameat(directory, temporary.c_str(), directory, name) != 0 || fsync(directory) != 0) {
      return Failed(part, errno);
    }
    files_[Raw(part)] = std::move(fd);
    return absl::OkStatus();
  }

  absl::Status Append(Part part, absl::string_view bytes) override {
    const int fd = files_[Raw(part)].get();
    return WriteAll(fd, bytes) == 0 && fdatasync(fd) == 0 ? absl::OkStatus() : Failed(part, errno);
  }

  std::string NameOf(Part part) const override {
    return Quoted((path_ / kNames[Raw(part)]).string());
  }

 private:
  absl::Status Failed(Part part, int error) const {
    return ErrnoError("cannot write " + NameOf(part), error);
  }

  const std::filesystem::path path_;
  const UniqueFd directory_;
  const UniqueFd lock_;
  std::array<UniqueFd, kNames.size()> files_;
};

// A mounted bucket may take a file, and then fail to rename it or to add to it.
absl::Status Probe(int directory, const std::string& context) {
  const UniqueFd fd(openat(directory, "probe.new", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  const bool works = fd.valid() && WriteAll(fd.get(), "1") == 0 && fsync(fd.get()) == 0 &&
                     renameat(directory, "probe.new", directory, "probe") == 0 &&
                     fsync(directory) == 0 && WriteAll(fd.get(), "2") == 0 &&
                     fdatasync(fd.get()) == 0;
  const absl::Status error = works ? absl::OkStatus() : ErrnoError(context);
  unlinkat(directory, "probe.new", 0);
  unlinkat(directory, "probe", 0);
  if (works) return absl::OkStatus();
  return {error.code(),
          absl::StrCat(error.message(),
                       "; it needs a file system with room that can write, rename and sync")};
}

}  // namespace

absl::StatusOr<std::shared_ptr<Storage>> OpenStateDirectory(const std::string& directory) {
  const std::string context = "cannot use the state directory " + Quoted(directory);
  std::error_code error;
  const bool created = std::filesystem::create_directories(directory, error);
  if (error) return ErrnoError(context, error.value());
  UniqueFd fd(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd.valid() || faccessat(fd.get(), ".", W_OK, AT_EACCESS) != 0) return ErrnoError(context);
  if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return ErrnoError(context);
    return absl::FailedPreconditionError(
        context +
        ": another coordinator is using it; stop that one, or give this job its own --state-dir");
  }
  // NFS keeps a directory's lock to each host. It shares that of a file that is open for writing.
  UniqueFd lock(openat(fd.get(), "lock", O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock.valid()) return ErrnoError(context);
  // Any other error is from a file system without such locks.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(
        context +
        ": another coordinator is using it, on another host. If that host is gone for good, remove "
        "the file \"lock\"");
  }
  MUSTER_RETURN_IF_ERROR(Probe(fd.get(), context));
  // The new directory's own entry must be as durable as the file in it.
  if (created && syncfs(fd.get()) != 0) return ErrnoError(context);
  return std::make_shared<StateDirectory>(directory, std::move(fd), std::move(lock));
}

}  // namespace muster
