#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace muster {

// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    Reset(other.Release());
    return *this;
  }
  ~UniqueFd() { Reset(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  [[nodiscard]] int Release() { return std::exchange(fd_, -1); }
  void Reset(int fd = -1);

 private:
  int fd_ = -1;
};

// "what: <the system's text for error>", with the nearest status code.
absl::Status ErrnoError(absl::string_view what, int error = errno);

// Writes all of `bytes`, and waits if the descriptor is full. Returns errno, or zero.
int WriteAll(int fd, absl::string_view bytes);

// The rest of the file. OutOfRange: that is over `most` bytes. `what` starts an error's message.
absl::StatusOr<std::string> ReadAll(int fd, std::size_t most, absl::string_view what);

// Raises the soft limit on open files, which is usually 1,024, to `wanted` or as near as allowed.
void RaiseOpenFileLimit(std::uint64_t wanted = UINT64_MAX);

// The variable's trimmed value. One that is empty counts as unset.
std::optional<std::string> GetEnv(const char* name);

}  // namespace muster
