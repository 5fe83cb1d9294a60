#include "base/process_tree.h"

#include <fcntl.h>

#include <cstddef>
#include <filesystem>
#include <string>
#include <system_error>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/posix.h"

namespace muster {
namespace {

std::optional<std::string> ReadProc(pid_t pid, absl::string_view name) {
  const UniqueFd file(open(absl::StrCat("/proc/", pid, "/", name).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return std::nullopt;
  return ReadAll(file.get(), SIZE_MAX / 2, name).value_or("");
}

// For kernels that were built without the "children" file.
std::vector<pid_t> ScanForChildren(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &pid)) continue;
    const std::optional<ProcessInfo> info = Inspect(pid);
    if (info && info->parent == parent) children.push_back(pid);
  }
  return children;
}

}  // namespace

std::optional<ProcessInfo> Inspect(pid_t pid) {
  // Fields are counted from the end of the name, which may itself hold spaces and parentheses.
  constexpr std::size_t kState = 0;
  constexpr std::size_t kParent = 1;
  constexpr std::size_t kFlags = 6;
  constexpr std::size_t kStart = 19;
  constexpr std::uint64_t kExitingFlag = 0x4;  // The kernel's PF_EXITING.
  const std::string stat = ReadProc(pid, "stat").value_or("");
  const std::vector<std::string> fields =
      absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
  ProcessInfo info;
  std::uint64_t flags = 0;
  if (fields.size() <= kStart || !absl::SimpleAtoi(fields[kParent], &info.parent) ||
      !absl::SimpleAtoi(fields[kFlags], &flags) ||
      !absl::SimpleAtoi(fields[kStart], &info.start_ticks)) {
    return std::nullopt;
  }
  info.name = stat.substr(0, stat.rfind(')')).substr(stat.find('(') + 1);
  info.zombie = fields[kState] == "Z";
  info.exiting = info.zombie || (flags & kExitingFlag) != 0;
  return info;
}

std::vector<pid_t> ChildrenOf(pid_t parent) {
  const std::optional<std::string> list =
      ReadProc(parent, absl::StrCat("task/", parent, "/children"));
  if (!list) return ScanForChildren(parent);
  std::vector<pid_t> children;
  for (const absl::string_view word : absl::StrSplit(*list, ' ')) {
    if (pid_t pid = 0; absl::SimpleAtoi(word, &pid)) children.push_back(pid);
  }
  return children;
}

bool HasHandler(pid_t pid, int signal) {
  const std::string status = ReadProc(pid, "status").value_or("");
  for (absl::string_view line : absl::StrSplit(status, '\n')) {
    std::uint64_t caught = 0;
    if (absl::ConsumePrefix(&line, "SigCgt:") && absl::SimpleHexAtoi(line, &caught)) {
      return (caught >> static_cast<unsigned>(signal - 1) & 1U) != 0;
    }
  }
  return false;
}

std::string CommandOf(pid_t pid) { return ReadProc(pid, "cmdline").value_or(""); }

LaunchId LaunchOf(pid_t pid) {
  const std::string variables = ReadProc(pid, "environ").value_or("");
  const std::string prefix = absl::StrCat(kLaunchIdVariable, "=");
  for (absl::string_view variable : absl::StrSplit(variables, '\0')) {
    std::uint64_t id = 0;
    if (absl::ConsumePrefix(&variable, prefix) && absl::SimpleAtoi(variable, &id)) {
      return LaunchId{id};
    }
  }
  return {};
}

}  // namespace muster
