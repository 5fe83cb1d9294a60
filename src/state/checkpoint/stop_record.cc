#include "state/checkpoint/stop_record.h"

#include <sstream>
#include <string>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "state/checkpoint/file_store.h"

namespace muster {
namespace {

constexpr const char* kFile = "stopped.txt";
constexpr const char* kFirstLine = "1 muster-stopped";
constexpr std::uint64_t kMaxBytes = 4096;

}  // namespace

absl::Status StopRecord::Write(const std::filesystem::path& folder) const {
  if (Read(folder) == *this) return absl::OkStatus();
  const std::string text = absl::StrFormat("%s\nstep %d of %d\n", kFirstLine, step, total_steps);
  MUSTER_RETURN_IF_ERROR(StoreOf(folder).Put(folder / kFile, text));
  return StoreOf(folder).SyncDirectory(folder);
}

std::optional<StopRecord> StopRecord::Read(const std::filesystem::path& folder) {
  std::istringstream file(ReadText(folder / kFile, kMaxBytes).value_or(""));
  std::string first;
  std::string word;
  StopRecord record;
  if (!std::getline(file, first) || first != kFirstLine) return std::nullopt;
  if (!(file >> word >> record.step >> word >> record.total_steps)) return std::nullopt;
  return record;
}

void StopRecord::Remove(const std::filesystem::path& folder) {
  if (Read(folder)) StoreOf(folder).Remove(folder / kFile);
}

}  // namespace muster
