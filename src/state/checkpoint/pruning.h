#pragma once

#include <filesystem>
#include <set>

#include <absl/status/status.h>

#include "state/checkpoint/parts.h"

// What a writer removes. A checkpoint in which somebody has put a file stays.
namespace muster {

// Before `next` is written: what killed writers left, and this shard's earlier parts of checkpoints
// that will never be complete.
absl::Status RemoveLeftovers(const std::filesystem::path& folder, const Part& next);

// After it is written, and only if all its shards are: every checkpoint before the last `kept`
// steps that have a sound one. Later steps than its own do not count, nor does any of
// `passed_over`.
absl::Status RemoveOldCheckpoints(const std::filesystem::path& folder, const Part& written,
                                  int kept, const std::set<CheckpointId>& passed_over);

}  // namespace muster
