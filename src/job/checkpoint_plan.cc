#include "job/checkpoint_plan.h"

#include <algorithm>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"

namespace muster {
namespace {

CheckpointId IdOf(const Version& version) {
  return {.step = version.step, .tag = version.origin + Raw(version.quorum)};
}

}  // namespace

absl::StatusOr<std::optional<std::int64_t>> CheckpointPlan::Resume(
    std::int64_t initial_step, std::int64_t total_steps,
    absl::FunctionRef<absl::Status(CheckpointId)> read) {
  // A running job may prune checkpoints faster than they are read. It can heal this replica.
  constexpr int kMaxPruned = 3;
  // The job's last member may write a newer one while this one reads, and then be gone.
  constexpr int kMaxRereads = 2;
  int rereads = 0;
  stored_step_ = initial_step;
  for (int pruned = 0; pruned < kMaxPruned;) {
    MUSTER_ASSIGN_OR_RETURN(const std::vector<CheckpointId> ids, folder_.List());
    const auto id = std::ranges::find_if(ids, [&](auto each) { return !WasRejected(each); });
    if (rejected_.empty() && (id == ids.end() || id->step <= initial_step)) return initial_step;
    if (id == ids.end()) break;
    const std::string path = Printable(folder_.PathOf(*id));
    if (id->step > total_steps) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the checkpoint %s has %d steps, and the job is to end after %d; ask for "
                          "more steps, or give another directory",
                          path, id->step, total_steps));
    }

    absl::Status error = read(*id);
    if (error.ok() && rereads++ < kMaxRereads && HasNewerThan(*id)) continue;
    if (error.ok()) {
      (rejected_.empty() ? LogInfo : LogWarning)(
          absl::StrFormat("rank %d loaded step %d from the checkpoint %s", rank_, id->step, path));
      return stored_step_ = id->step;
    }
    rejected_.push_back(*id);
    if (absl::IsNotFound(error)) {
      ++pruned;
    } else if (absl::IsDataLoss(error)) {
      LogError(absl::StrFormat("rank %d passes over the checkpoint of step %d: %s", rank_, id->step,
                               error.message()));
    } else {
      return error;
    }
  }
  LogError(absl::StrFormat(
      "rank %d could read no checkpoint, so it needs another replica's state. To start again from "
      "the beginning, move the checkpoints away",
      rank_));
  return std::nullopt;
}

bool CheckpointPlan::IsDue(std::int64_t step) {
  if (step / every_ == stored_step_ / every_) return false;
  if (step % every_ == 0) owed_ = true;
  if (owed_) return true;
  // Another member was the writer when this interval began, and may or may not have lived to do it.
  const absl::StatusOr<std::vector<CheckpointId>> ids = folder_.List();
  for (const CheckpointId id : ids.value_or(std::vector<CheckpointId>())) {
    if (id.step / every_ == step / every_ && id.step <= step && !WasRejected(id)) {
      stored_step_ = id.step;
      return false;
    }
  }
  return owed_ = true;
}

bool CheckpointPlan::IsUnsaved(const Version& version) const {
  return version.quorum != QuorumId{} && version.step != stored_step_;
}

absl::StatusOr<bool> CheckpointPlan::IsMissing(const Version& version, int turns,
                                               absl::Duration patience) const {
  using enum CheckpointFolder::Presence;
  constexpr absl::Duration kTurn = absl::Milliseconds(250);
  constexpr int kMaxTurns = 8;
  if (version.quorum == QuorumId{}) return false;
  const absl::Time start = MonotonicNow();
  while (true) {
    const CheckpointFolder::Presence presence = folder_.Find(IdOf(version));
    const absl::Duration waited = MonotonicNow() - start;
    if (presence == kThere || (presence == kUnderWay && waited >= patience)) return false;
    if (presence == kAbsent && waited >= std::min(turns, kMaxTurns) * kTurn) return true;
    MUSTER_RETURN_IF_ERROR(SleepInterruptibly(std::max(absl::Milliseconds(10), waited / 10)));
  }
}

CheckpointId CheckpointPlan::Begin(const Version& version) {
  stored_step_ = version.step;
  owed_ = false;
  return IdOf(version);
}

bool CheckpointPlan::HasNewerThan(CheckpointId id) const {
  return std::ranges::any_of(folder_.List().value_or(std::vector<CheckpointId>()),
                             [&](auto each) { return each.step > id.step && !WasRejected(each); });
}

bool CheckpointPlan::WasRejected(CheckpointId id) const {
  return std::ranges::any_of(
      rejected_, [&](CheckpointId each) { return each.step == id.step && each.tag == id.tag; });
}

}  // namespace muster
