#include "state/checkpoint/stop_record.h"

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <span>
#include <string>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "base/posix.h"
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
  const std::filesystem::path temp_part = folder / (".muster-new-" + RandomToken());
  const absl::Cleanup remove = [&] { unlink(temp_part.c_str()); };
  const std::string text = absl::StrFormat("%s\nstep %d of %d\n", kFirstLine, step, total_steps);
  MUSTER_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(temp_part));
  MUSTER_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(text))));
  MUSTER_RETURN_IF_ERROR(file.Sync());
  if (std::rename(temp_part.c_str(), (folder / kFile).c_str()) == 0) return SyncDirectory(folder);
  const int error = errno;
  return ErrnoError("cannot write " + QuotedPath(folder / kFile), error);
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
