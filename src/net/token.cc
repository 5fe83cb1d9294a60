#include "net/token.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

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

absl::StatusOr<std::string> ReadOwnFile(const fs::path& folder) {
  const fs::path path = folder / "token";
  if (access(path.c_str(), F_OK) != 0) {
    if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
      return ErrnoError("cannot make " + Quoted(folder.string()));
    }
    MUSTER_RETURN_IF_ERROR(MakeOwnFile(path));
  }
  // Another user may have put a pipe there.
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts = {};
  if (file.valid() && (fstat(file.get(), &facts) != 0 || facts.st_uid != geteuid() ||
                       (facts.st_mode & (S_IRWXG | S_IRWXO)) != 0)) {
    return absl::PermissionDeniedError(
        Quoted(path.string()) + " is open to other users, and must be deleted to be made anew");
  }
  return ReadSecret(file, path);
}

absl::StatusOr<Token> FindOwnToken() {
  const absl::StatusOr<fs::path> home = ParseLocalPath("~/.muster");
  absl::StatusOr<std::string> secret = home.ok() ? ReadOwnFile(*home) : home.status();
  if (secret.ok()) return Token{.secret = *std::move(secret), .given = false};
  const absl::Status refusal = absl::InvalidArgumentError(
      absl::StrFormat("the home folder cannot hold the job's token (%s); %s",
                      secret.status().message(), kSetTokenAdvice));
  // Not TMPDIR, which may differ among a job's processes.
  secret = ReadOwnFile(absl::StrCat("/tmp/muster-", geteuid()));
  if (!secret.ok()) return refusal;
  return Token{.secret = *std::move(secret), .given = false, .on_other_hosts = refusal};
}

}  // namespace

absl::StatusOr<Token> FindToken(absl::string_view argument) {
  MUSTER_RETURN_IF_ERROR(ReadEncryption().status());
  if (!argument.empty()) return Token{std::string(argument)};
  if (std::optional<std::string> secret = GetEnv("MUSTER_TOKEN")) return Token{*std::move(secret)};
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
