#include "cli/command.h"

#include <cstdio>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/text.h"
#include "base/time.h"

namespace muster::cli {

Flag SwitchFlag(const std::string& names, const std::string& help, bool& target) {
  return ParsedFlag(names, "", help, target,
                    [](absl::string_view) { return absl::StatusOr<bool>(true); });
}

Flag TextFlag(const std::string& names, const std::string& value_name, const std::string& help,
              std::string& target) {
  return ParsedFlag(names, value_name, help, target,
                    [](absl::string_view text) -> absl::StatusOr<std::string> {
                      if (text.empty()) return absl::InvalidArgumentError("the value is empty");
                      return std::string(text);
                    });
}

Flag PathFlag(const std::string& names, const std::string& value_name, const std::string& help,
              std::string& target) {
  return ParsedFlag(names, value_name, help, target, ParseLocalPath);
}

Flag DurationFlag(const std::string& names, const std::string& help, absl::Duration& target) {
  return ParsedFlag(names, "D", absl::StrCat(help, " (default ", HumanDuration(target), ")"),
                    target, ParseDuration);
}

Flag Required(Flag flag) {
  flag.required = true;
  return flag;
}

absl::StatusOr<std::int64_t> ParseInteger(absl::string_view text, std::int64_t lowest,
                                          std::int64_t highest) {
  std::int64_t value = 0;
  if (!absl::SimpleAtoi(Trim(text), &value) || value < lowest || value > highest) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is not a whole number from %d to %d", Quoted(text), lowest, highest));
  }
  return value;
}

absl::StatusOr<bool> ParseEither(absl::string_view words, absl::string_view text) {
  const std::pair<absl::string_view, absl::string_view> both = absl::StrSplit(words, '|');
  const bool is_second = absl::EqualsIgnoreCase(Trim(text), both.second);
  if (is_second || absl::EqualsIgnoreCase(Trim(text), both.first)) return is_second;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is neither %s nor %s", Quoted(text), both.first, both.second));
}

absl::Status PrintResult(const std::string& text) {
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  return written ? absl::OkStatus() : ErrnoError("cannot write to stdout");
}

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return kExitSuccess;
  LogError(status.message());
  return absl::IsInvalidArgument(status) ? kExitUsage : kExitFailure;
}

}  // namespace muster::cli
