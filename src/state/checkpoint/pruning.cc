#include "state/checkpoint/pruning.h"

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/status.h"
#include "state/checkpoint/files.h"
#include "state/checkpoint/part_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// Whether some shard neither has its part nor is writing it. The temporary parts were listed first,
// so one that has been published since is found under its new name.
bool IsOrphaned(const fs::path& folder, const Checkpoint& checkpoint,
                const std::vector<Part>& temp_parts) {
  for (int index = 0; index < checkpoint.shards; ++index) {
    const Part part = {checkpoint.id, {index, checkpoint.shards}};
    std::error_code error;
    if (std::ranges::count(temp_parts, part) == 0 && !fs::exists(folder / part.Name(), error) &&
        !error) {
      return true;
    }
  }
  return false;
}

bool HoldsOtherFiles(const fs::path& folder, const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.parts, [&](const Part& part) {
    const fs::path path = folder / part.Name();
    std::error_code unused;
    return !HoldsOnlyOurFiles(path) && fs::exists(path, unused);  // Or another shard removed it.
  });
}

}  // namespace

absl::Status RemoveLeftovers(const fs::path& folder, const Part& next) {
  EmptyTrash(folder);
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Part> temp_parts, SweepTempParts(folder));
  if (next.shard.count == 1) return absl::OkStatus();

  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(folder));
  absl::Status status;
  for (const Checkpoint& checkpoint : found) {
    const Part own = {checkpoint.id, next.shard};
    const fs::path path = folder / own.Name();
    if (checkpoint.complete() || checkpoint.id.step >= next.id.step ||
        checkpoint.shards != next.shard.count || !HoldsOnlyOurFiles(path) ||
        !IsOrphaned(folder, checkpoint, temp_parts)) {
      continue;
    }
    LogWarning(absl::StrFormat(
        "removing %s: not every shard of that checkpoint was written. If this repeats, check that "
        "all ranks share the folder",
        QuotedPath(path)));
    status.Update(Discard(path));
  }
  return status;
}

absl::Status RemoveOldCheckpoints(const fs::path& folder, const Part& written, int kept,
                                  const std::set<CheckpointId>& passed_over) {
  MUSTER_ASSIGN_OR_RETURN(std::vector<Checkpoint> found, FindCheckpoints(folder));
  std::erase_if(found, [&](const Checkpoint& checkpoint) {
    return checkpoint.shards != written.shard.count || checkpoint.id.step > written.id.step;
  });
  const auto sound = [&](const Checkpoint& checkpoint) {
    return checkpoint.complete() && !passed_over.contains(checkpoint.id) &&
           std::ranges::all_of(checkpoint.parts,
                               [&](const Part& part) { return InspectPart(folder, part).ok(); });
  };
  const auto newest = std::ranges::find(found, written.id, &Checkpoint::id);
  if (newest == found.end() || !sound(*newest)) return absl::OkStatus();
  // Another shard may have renamed its part, and not yet have flushed the name.
  if (written.shard.count > 1) MUSTER_RETURN_IF_ERROR(SyncDirectory(folder));

  // By steps, so that two writers of one step never remove each other's work.
  std::int64_t oldest_kept = written.id.step;
  int steps = 1;
  absl::Status status;
  for (const Checkpoint& checkpoint : found) {
    if (checkpoint.id.step >= oldest_kept) continue;
    if (steps < kept) {
      if (!sound(checkpoint)) continue;
      oldest_kept = checkpoint.id.step;
      ++steps;
    } else if (!HoldsOtherFiles(folder, checkpoint)) {
      for (const Part& part : checkpoint.parts) status.Update(Discard(folder / part.Name()));
    }
  }
  return status;
}

}  // namespace muster
