#include "state/checkpoint/temp_part.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// Then the part's name, the writer's host and a random number, with underscores between.
constexpr absl::string_view kTempPartPrefix = ".muster-draft-";

// Many shared file systems keep locks to each host, so a writer elsewhere is dead only when it has
// also written nothing for this long.
constexpr absl::Duration kMaxSilence = absl::Minutes(10);

bool LongSilent(const fs::path& path) {
  struct stat status = {};
  return stat(path.c_str(), &status) == 0 &&
         absl::Now() - absl::TimeFromTimespec(status.st_mtim) > kMaxSilence;
}

// True if it is gone.
bool RemoveIfDead(const fs::path& temp_part, bool same_host) {
  const fs::path data = temp_part / Part::kDataFile;
  const UniqueFd fd(open(data.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
  if (!fd.valid()) return (same_host || LongSilent(temp_part)) && rmdir(temp_part.c_str()) == 0;
  const bool locked = flock(fd.get(), LOCK_EX | LOCK_NB) == 0;
  if (!locked && errno == EWOULDBLOCK) return false;
  if (!(locked && same_host) && !LongSilent(data)) return false;
  if (!HoldsOnlyOurFiles(temp_part)) return false;
  const absl::Status removed = Discard(temp_part);
  if (!removed.ok()) LogWarning(removed.message());
  return removed.ok();
}

}  // namespace

TempPart::~TempPart() { Drop(); }

void TempPart::Drop() {
  data_.reset();  // NFS would keep a file that is open, and with it the directory.
  if (!path_.empty()) Erase(std::exchange(path_, {}));
}

absl::Status TempPart::Begin(const fs::path& folder, const Part& part) {
  // Until it is locked a temporary part looks dead, and another writer's sweep may take it.
  constexpr int kMaxTries = 16;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    Drop();
    const fs::path path = folder / absl::StrFormat("%s%s_%s_%016x", kTempPartPrefix, part.Name(),
                                                   KernelId(), RandomId());
    if (mkdir(path.c_str(), 0777) != 0) {
      const int error = errno;
      return ErrnoError("cannot write in " + QuotedPath(folder), error);
    }
    path_ = path;
    absl::StatusOr<OutputFile> data = OutputFile::Create(path / Part::kDataFile);
    if (absl::IsNotFound(data.status())) continue;
    MUSTER_ASSIGN_OR_RETURN(data_, std::move(data));
    // Any other error is from a file system without locks.
    const bool taken = flock(data_->fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  }
  return absl::AbortedError("something keeps removing new files from " + QuotedPath(folder));
}

absl::Status TempPart::Publish(const fs::path& destination) {
  MUSTER_RETURN_IF_ERROR(SyncDirectory(path_));
  if (std::rename(path_.c_str(), destination.c_str()) != 0) {
    const int error = errno == ENOTEMPTY ? EEXIST : errno;
    return ErrnoError("cannot rename the finished files to " + QuotedPath(destination), error);
  }
  path_.clear();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Part>> SweepTempParts(const fs::path& folder) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectories(folder));
  std::vector<Part> live;
  for (const std::string& name : names) {
    absl::string_view rest = name;
    if (!absl::ConsumePrefix(&rest, kTempPartPrefix)) continue;
    const std::vector<absl::string_view> words = absl::StrSplit(rest, '_');
    const std::optional<Part> part = words.size() == 3 ? Part::FromName(words[0]) : std::nullopt;
    if (part && !RemoveIfDead(folder / name, words[1] == KernelId())) live.push_back(*part);
  }
  return live;
}

}  // namespace muster
