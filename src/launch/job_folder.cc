#include "launch/job_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/path.h"
#include "base/posix.h"
#include "state/checkpoint/directories.h"
#include "state/checkpoint/file_store.h"
#include "state/checkpoint/stop_record.h"
#include "state/checkpoint/stored_checkpoint.h"

namespace muster::launch {
namespace {

namespace fs = std::filesystem;

std::optional<Checkpoint> NewestIn(const fs::path& folder) {
  if (IsUrl(folder)) return std::nullopt;  // Only a worker can look there.
  std::optional<Checkpoint> newest;
  absl::Time newest_at = absl::InfinitePast();
  for (const Checkpoint& each : FindCheckpoints(folder).value_or(std::vector<Checkpoint>())) {
    if (newest && each.id.step < newest->id.step) break;
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(each);
    if (!each.complete || !stored.ok() || !stored->ReadShard(0).ok()) continue;
    // A step is written again if its first checkpoint turns out to be damaged.
    const absl::Time written = stored->WrittenAt().value_or(absl::InfinitePast());
    if (newest && written <= newest_at) continue;
    newest = each;
    newest_at = written;
  }
  return newest;
}

}  // namespace

void JobFolder::ChooseDefault(std::uint64_t run) {
  // On a cluster, the working folder is the likeliest to be shared and to have room.
  for (const std::string& place : {std::string("."), std::string("~"), std::string("/var/tmp"),
                                   GetEnv("TMPDIR").value_or("/tmp")}) {
    std::error_code error;
    const fs::path parent = fs::canonical(ParseLocalPath(place).value_or(fs::path()), error);
    if (error || faccessat(AT_FDCWD, parent.c_str(), W_OK | X_OK, AT_EACCESS) != 0) continue;
    default_ = parent / absl::StrFormat("%s%016x", kDefaultFolderPrefix, run);
    return;
  }
}

bool JobFolder::IsDefault(const fs::path& folder) const {
  return !default_.empty() && (folder == default_ || folder.parent_path() == default_);
}

void JobFolder::Note(const fs::path& folder, std::uint64_t run) {
  uses_default_ |= IsDefault(folder);
  // A restarted worker passes through the earlier stages, in which it locks nothing.
  if (last_.empty() || run != 0) last_ = folder;
  if (run == 0 || IsUrl(folder) || std::exchange(locked_, folder) == folder) return;
  (first_lock_ ? last_lock_ : first_lock_) = FolderLock::Take(folder, run).value_or(nullptr);
}

absl::Status JobFolder::CheckNoLaterStage(int last_stage) const {
  if (last_.empty()) return absl::OkStatus();
  const bool is_inner = last_.filename() == StageFolder(last_stage);
  const fs::path next = (is_inner ? last_.parent_path() : last_) / StageFolder(last_stage + 1);
  if (!NewestIn(next)) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the program has ended before the stage that is saved in %s. If it skipped an earlier one, "
      "its results are those of the wrong stages: make every Replica in every run, or give each a "
      "checkpoint_dir of its own",
      QuotedPath(next)));
}

std::string JobFolder::Close(Ending ending) {
  first_lock_.reset();
  last_lock_.reset();
  const bool is_default = IsDefault(last_);
  if (ending == Ending::kClean && !last_.empty() && !IsUrl(last_)) StopRecord::Remove(last_);
  if (ending == Ending::kClean && uses_default_) {
    std::error_code error;  // Other nodes may be removing it too.
    fs::remove_all(default_, error);
    if (is_default) return "the program has had the final state, so no checkpoint is kept";
  }
  if (is_default) rmdir(last_.c_str());
  rmdir(default_.c_str());
  if (!rescued_.empty()) {
    return absl::StrFormat(
        "the state is in %s, as %s could not be written; move it there to resume",
        QuotedPath(rescued_), QuotedPath(last_));
  }
  if (last_.empty()) return "";
  if (IsUrl(last_)) return "the checkpoints are in " + QuotedPath(last_);
  const std::optional<Checkpoint> newest = NewestIn(last_);
  if (newest && ending == Ending::kClean) {
    return "the final state is in " +
           QuotedPath(newest->directories.size() == 1 ? newest->directories[0] : last_);
  }
  const bool has_default = uses_default_ && access(default_.c_str(), F_OK) == 0;
  if (!newest && (!has_default || last_ == default_)) {
    return is_default ? "no checkpoint was written"
                      : "there is no usable checkpoint in " + QuotedPath(last_);
  }
  const std::string what =
      newest ? absl::StrFormat("step %d is saved in %s", newest->id.step, QuotedPath(last_))
             : "the earlier stages are saved in " + QuotedPath(default_);
  return absl::StrFormat("%s; to %s, run the same command%s", what,
                         ending == Ending::kUnfinished ? "resume" : "hand it to the program",
                         has_default ? " with --checkpoint-dir " + QuotedPath(default_) : "");
}

}  // namespace muster::launch
