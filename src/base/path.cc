#include "base/path.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "base/posix.h"
#include "base/text.h"

namespace muster {
namespace {

// "s3" for "s3://b/x", and for "s3:/b/x", which is what Python's pathlib makes of it.
std::optional<absl::string_view> SchemeOf(absl::string_view text) {
  text = Trim(text);
  const std::size_t slash = text.find('/');
  if (slash == absl::string_view::npos || slash < 2 || text[slash - 1] != ':') return std::nullopt;
  const absl::string_view scheme = text.substr(0, slash - 1);
  // The colon is for chains such as fsspec's "simplecache::s3".
  const bool plain = std::ranges::all_of(
      scheme, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("+-._:", c); });
  return plain && absl::ascii_isalpha(scheme[0]) ? std::optional(scheme) : std::nullopt;
}

// Of this process's user, if `user` is empty.
std::optional<std::string> HomeOf(const std::string& user) {
  if (std::optional<std::string> home = GetEnv("HOME"); home && user.empty()) return home;
  passwd entry = {};
  passwd* found = nullptr;
  std::vector<char> buffer(std::size_t{64} << 10U);
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  if (found == nullptr || *found->pw_dir == '\0') return std::nullopt;
  return found->pw_dir;
}

}  // namespace

absl::StatusOr<std::filesystem::path> ParseLocalPath(absl::string_view text) {
  const auto refuse = [&](const auto&... problem) {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(text), problem...));
  };
  if (Trim(text).empty()) return absl::InvalidArgumentError("the path is empty");
  if (std::ranges::any_of(text, absl::ascii_iscntrl)) {
    return refuse(" has a control character; if it comes from a file, check its line endings");
  }
  if (const std::optional<absl::string_view> scheme = SchemeOf(text)) {
    return refuse(" is a URL (", *scheme, "://); give a local or mounted path");
  }

  std::string expanded(text);
  if (text.front() == '~') {
    const std::size_t end = std::min(text.find('/'), text.size());
    const std::optional<std::string> home = HomeOf(expanded.substr(1, end - 1));
    if (!home) {
      return refuse(": no home directory is known for ", Quoted(text.substr(0, end)),
                    "; give the whole path");
    }
    expanded.replace(0, end, *home);
  }
  std::error_code error;
  std::filesystem::path path = std::filesystem::absolute(expanded, error);
  if (!error) return path;
  return refuse(" is relative to a working directory that cannot be found (", error.message(),
                "); give the whole path");
}

absl::StatusOr<std::filesystem::path> ParsePathOrUrl(absl::string_view text) {
  const std::optional<absl::string_view> scheme = SchemeOf(text);
  if (!scheme || std::ranges::any_of(text, absl::ascii_iscntrl)) return ParseLocalPath(text);
  absl::string_view rest = Trim(text).substr(scheme->size() + 2);
  absl::ConsumePrefix(&rest, "/");
  const std::string lower = absl::AsciiStrToLower(*scheme);
  if (lower == "file") return ParseLocalPath(absl::StrCat("/", absl::StripPrefix(rest, "/")));
  while (absl::ConsumeSuffix(&rest, "/")) continue;
  if (rest.empty()) return absl::InvalidArgumentError(Quoted(text) + " names no bucket or folder");
  return absl::StrCat(lower, "://", rest);
}

bool IsUrl(const std::filesystem::path& path) { return SchemeOf(path.native()).has_value(); }

}  // namespace muster
