#include "state/checkpoint/stop_record.h"

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "base/random.h"
#include "base/status.h"
#include "state/checkpoint/files.h"

namespace muster {
namespace {

constexpr const char* kFile = "stopped.txt";
constexpr const char* kFirstLine = "1 muster-stopped";

}  // namespace

absl::Status StopRecord::Write(const std::filesystem::path& folder) const {
  if (Read(folder) == *this) return absl::OkStatus();
  const std::filesystem::path temp_file = folder / (".muster-new-" + RandomToken());
  const absl::Cleanup remove = [&] { unlink(temp_file.c_str()); };
  const std::string text = absl::StrFormat("%s\nstep %d of %d\n", kFirstLine, step, total_steps);
  MUSTER_RETURN_IF_ERROR(WriteNewFile(temp_file, text));
  const std::filesystem::path path = folder / kFile;
  if (std::rename(temp_file.c_str(), path.c_str()) != 0) return FileError("cannot write", path);
  return SyncDirectory(folder);
}

std::optional<StopRecord> StopRecord::Read(const std::filesystem::path& folder) {
  std::ifstream file(folder / kFile);
  std::string first;
  std::string word;
  StopRecord record;
  if (!std::getline(file, first) || first != kFirstLine) return std::nullopt;
  if (!(file >> word >> record.step >> word >> record.total_steps)) return std::nullopt;
  return record;
}

void StopRecord::Remove(const std::filesystem::path& folder) {
  if (Read(folder)) unlink((folder / kFile).c_str());
}

}  // namespace muster
