#include "base/memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

namespace muster {
namespace {

namespace fs = std::filesystem;

// The number after the word `key`, or the file's first if there is no key.
std::optional<std::uint64_t> ReadNumber(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct GroupFiles {
  const char* root;
  const char* limit;
  const char* usage;
  const char* reclaimable;  // In memory.stat.
};
constexpr GroupFiles kVersion1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                  "memory.usage_in_bytes", "total_inactive_file"};
constexpr GroupFiles kVersion2 = {"/sys/fs/cgroup", "memory.max", "memory.current",
                                  "inactive_file"};

// A limit may be on any group above this one, as Slurm's is on the job.
std::uint64_t LeftInGroup(const GroupFiles& files, fs::path group) {
  std::uint64_t least = UINT64_MAX;
  for (bool more = true; more; group = group.parent_path()) {
    more = group.has_relative_path();
    const fs::path folder = files.root / group.relative_path();
    const std::optional<std::uint64_t> limit = ReadNumber(folder / files.limit);
    if (!limit) continue;
    std::uint64_t used = ReadNumber(folder / files.usage).value_or(*limit);
    used -= std::min(used, ReadNumber(folder / "memory.stat", files.reclaimable).value_or(0));
    least = std::min(least, *limit - std::min(*limit, used));
  }
  return least;
}

}  // namespace

std::uint64_t AvailableMemory() {
  std::uint64_t least = ReadNumber("/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 || !(fields[1].empty() || absl::StrContains(fields[1], "memory")))
      continue;
    least = std::min(least, LeftInGroup(fields[1].empty() ? kVersion2 : kVersion1, fields[2]));
  }
  return least;
}

}  // namespace muster
