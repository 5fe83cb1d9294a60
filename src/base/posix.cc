#include "base/posix.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/text.h"

namespace muster {

void UniqueFd::Reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

absl::Status ErrnoError(absl::string_view what, int error) {
  // ErrnoToStatus() builds a table on first use, behind a guard that ThreadSanitizer cannot see.
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(what, ": ", std::generic_category().message(error))};
}

int WriteAll(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    if (const ssize_t size = write(fd, bytes.data(), bytes.size()); size >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(size));
    } else if (errno == EAGAIN) {
      pollfd writable = {.fd = fd, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

absl::StatusOr<std::string> ReadAll(int fd, std::size_t most, absl::string_view what) {
  // A plain file that is too long is not read at all. Others do not know their size.
  struct stat facts = {};
  const off_t left =
      fstat(fd, &facts) == 0 && S_ISREG(facts.st_mode) ? facts.st_size - lseek(fd, 0, SEEK_CUR) : 0;
  std::string bytes;
  std::array<char, 65536> piece = {};
  while (std::cmp_less_equal(left, most) && bytes.size() <= most) {
    const ssize_t size = read(fd, piece.data(), piece.size());
    if (size == 0) return bytes;
    if (size < 0 && errno != EINTR) return ErrnoError(what);
    if (size > 0) bytes.append(piece.data(), static_cast<std::size_t>(size));
  }
  return absl::OutOfRangeError(absl::StrCat(what, ": it is over ", HumanBytes(most)));
}

void RaiseOpenFileLimit(std::uint64_t wanted) {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min<rlim_t>(wanted, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::optional<std::string> GetEnv(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Muster never sets any.
  if (value == nullptr || Trim(value).empty()) return std::nullopt;
  return std::string(Trim(value));
}

}  // namespace muster
