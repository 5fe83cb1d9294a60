#pragma once

#include <filesystem>
#include <memory>
#include <set>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "state/checkpoint/lock_file.h"
#include "state/checkpoint/names.h"

// What a writer removes, and what it leaves. A checkpoint in which somebody has put a file stays.
namespace muster {

// Keeps the files of that attempt from being taken for leftovers.
absl::StatusOr<std::unique_ptr<LockFile>> AnnounceWrite(const std::filesystem::path& folder,
                                                        const Part& part);
bool IsBeingWritten(const std::filesystem::path& folder, CheckpointId id);

// Before a write: the files of attempts that have no live writer, and will never be complete.
absl::Status RemoveLeftovers(const std::filesystem::path& folder, absl::Time storage_time);

// Once `written` is complete: every checkpoint before the last `kept` steps that have a sound one.
// Later steps than its own do not count, nor does any of `passed_over`.
absl::Status RemoveOldCheckpoints(const std::filesystem::path& folder, CheckpointId written,
                                  int kept, const std::set<CheckpointId>& passed_over);

}  // namespace muster
