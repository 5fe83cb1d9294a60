#include "base/posix.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>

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
