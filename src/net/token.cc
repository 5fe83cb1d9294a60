#include "net/token.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "net/encryption.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxFileBytes = 4096;

absl::StatusOr<std::string> ReadSecret(const UniqueFd& file, const fs::path& path) {
  const std::string what = "cannot read " + Quoted(path.string());
  if (!file.valid()) return ErrnoError(what);
  MUSTER_ASSIGN_OR_RETURN(const std::string text, ReadAll(file.get(), kMaxFileBytes, what));
  if (Trim(text).empty()) return absl::NotFoundError(Quoted(path.string()) + " is empty");
  // Workers get it in a variable.
  if (text.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(Quoted(path.string()) + " is not text in ASCII or UTF-8");
  }
  return std::string(Trim(text));
}

UniqueFd OpenToRead(const fs::path& path) {
  return UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

absl::StatusOr<std::string> ReadNamedFile(const std::string& name) {
  MUSTER_ASSIGN_OR_RETURN(const fs::path path, ParseLocalPath(name));
  return ReadSecret(OpenToRead(path), path);
}

// Of the hosts that start at once, the first to link its file wins, on NFS too.
absl::Status MakeOwnFile(const fs::path& path) {
  const std::string what = "cannot make " + Quoted(path.string());
  const std::string draft = absl::StrCat(path.string(), ".", RandomId());
  const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError(what);
  int error = WriteAll(file.get(), RandomToken() + "\n");
  if (error == 0 && (fsync(file.get()) != 0 || link(draft.c_str(), path.c_str()) != 0))
    error = errno;
  unlink(draft.c_str());
  return error == 0 || error == EEXIST ? absl::OkStatus() : ErrnoError(what, error);
}

bool IsPrivate(const struct stat& facts) {
  return facts.st_uid == geteuid() && (facts.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

absl::StatusOr<Token> ReadOwnFile(const fs::path& folder) {
  const fs::path path = folder / "token";
  if (access(path.c_str(), F_OK) != 0) {
    if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
      return ErrnoError("cannot make " + Quoted(folder.string()));
    }
    MUSTER_RETURN_IF_ERROR(MakeOwnFile(path));
  }
  // Another user may have put a pipe there, or a link to any file of this user's.
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat of_file = {};
  struct stat of_folder = {};
  const bool is_safe = fstat(file.get(), &of_file) == 0 && lstat(folder.c_str(), &of_folder) == 0 &&
                       of_folder.st_uid == geteuid() &&
                       (IsPrivate(of_file) || IsPrivate(of_folder));
  if (file.valid() && !is_safe) {
    return absl::PermissionDeniedError(
        Quoted(path.string()) +
        " is open to other users: delete it once no job of yours runs, or if nobody can have read "
        "it, give it mode 600");
  }
  MUSTER_ASSIGN_OR_RETURN(std::string secret, ReadSecret(file, path));
  return Token{std::move(secret), path};
}

absl::StatusOr<Token> FindOwnToken() {
  const absl::StatusOr<fs::path> home = ParseLocalPath("~/.muster");
  absl::StatusOr<Token> at_home = home.ok() ? ReadOwnFile(*home) : home.status();
  if (at_home.ok()) return at_home;
  std::string why(at_home.status().message());
  // Not TMPDIR, which may differ among a job's processes.
  absl::StatusOr<Token> here = ReadOwnFile(absl::StrCat("/tmp/muster-", geteuid()));
  if (!here.ok()) absl::StrAppend(&why, "; and ", here.status().message());
  absl::Status refusal = absl::InvalidArgumentError(absl::StrFormat(
      "the home folder cannot hold the job's token (%s); %s", why, kSetTokenAdvice));
  if (!here.ok()) return refusal;
  // The user's running jobs may have it, and would refuse this process with no word of why.
  if (static std::atomic<bool> warned = false;
      home.ok() && access((*home / "token").c_str(), F_OK) == 0 && !warned.exchange(true)) {
    LogWarning("using a token for this host alone: " + why);
  }
  here->on_other_hosts = std::move(refusal);
  return here;
}

absl::StatusOr<Token> TokenOfVariable(std::string secret) {
  const absl::StatusOr<fs::path> path = ParseLocalPath(secret);
  const bool names_a_file =
      secret.find('/') != std::string::npos && path.ok() && access(path->c_str(), F_OK) == 0;
  if (!names_a_file) return Token{std::move(secret)};
  return absl::InvalidArgumentError(
      "MUSTER_TOKEN is the path of a file, which is no secret; give that as MUSTER_TOKEN_FILE");
}

}  // namespace

absl::StatusOr<Token> FindToken(absl::string_view argument) {
  MUSTER_RETURN_IF_ERROR(ReadEncryption().status());
  if (!argument.empty()) return Token{std::string(argument)};
  if (std::optional<std::string> secret = GetEnv("MUSTER_TOKEN"))
    return TokenOfVariable(*std::move(secret));
  const std::optional<std::string> name = GetEnv("MUSTER_TOKEN_FILE");
  if (!name) return FindOwnToken();
  absl::StatusOr<std::string> secret = ReadNamedFile(*name);
  if (secret.ok()) return Token{*std::move(secret)};
  return absl::InvalidArgumentError(absl::StrCat("MUSTER_TOKEN_FILE: ", secret.status().message()));
}

bool IsTokenGiven(absl::string_view argument) {
  return !argument.empty() || GetEnv("MUSTER_TOKEN") || GetEnv("MUSTER_TOKEN_FILE");
}

absl::Status CheckTokenFor(const SocketAddress& bound, absl::string_view token) {
  if (bound.is_loopback() || token.size() >= kShortestToken) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("anyone who can reach %s could guess a token of under %d characters; %s",
                      bound.host_port().ToString(), kShortestToken, kSetTokenAdvice));
}

}  // namespace muster
