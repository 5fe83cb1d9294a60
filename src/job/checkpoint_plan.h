#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "checkpoint/folder.h"
#include "quorum/version.h"

namespace muster {

// Decides for a replica which checkpoint it resumes from, and when it writes one.
class CheckpointPlan {
 public:
  CheckpointPlan(CheckpointFolder folder, std::int64_t every, int rank)
      : folder_(std::move(folder)), every_(every), rank_(rank) {}

  // Has `read` load the newest checkpoint that is whole, unless the program's own state is as far.
  // Returns the steps that the state then holds; nothing if a damaged checkpoint has spoilt it.
  // Any error of `read` but DataLoss and NotFound is passed on.
  absl::StatusOr<std::optional<std::int64_t>> Resume(
      std::int64_t initial_step, std::int64_t total_steps,
      absl::FunctionRef<absl::Status(CheckpointId)> read);

  // Whether the interval of `step` still lacks its checkpoint.
  bool IsDue(std::int64_t step);

  // Whether `version` has steps that the job has committed and this replica has not stored.
  bool IsUnsaved(const Version& version) const;

  // Whether this replica has to write `version` after all. The members before it get a head start
  // of `turns`, and a write that is under way gets `patience` to end. Interruptible.
  absl::StatusOr<bool> IsMissing(const Version& version, int turns, absl::Duration patience) const;

  // Records that `version` is being written, and names its checkpoint.
  CheckpointId Begin(const Version& version);

 private:
  bool HasNewerThan(CheckpointId id) const;
  bool WasRejected(CheckpointId id) const;

  CheckpointFolder folder_;
  std::int64_t every_;
  int rank_;
  std::int64_t stored_step_ = 0;  // Of the last checkpoint that this replica knows of.
  bool owed_ = false;
  std::vector<CheckpointId> rejected_;
};

}  // namespace muster
