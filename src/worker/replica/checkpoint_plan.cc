#include "worker/replica/checkpoint_plan.h"

#include <algorithm>

#include "base/limits.h"
#include "state/checkpoint/part_writer.h"

namespace muster {
namespace {

// Training for every second of a checkpoint's cost. The margin over 100 is for the comparison.
constexpr int kTrainingPerCost = 150;
// More would gain little, and every reader opens every writer's files.
constexpr int kMostWriters = 64;
constexpr int kMostParts = 1024;
constexpr int kMaxIncomplete = 2;

}  // namespace

bool CheckpointPlan::NoteIncomplete(bool lost_a_member) {
  requested_ = next_alone_ = true;
  return !lost_a_member && ++incomplete_ == kMaxIncomplete;
}

int CheckpointPlan::MostWriters(std::uint64_t shard_bytes, int shards, int members) const {
  if (next_alone_ || incomplete_ >= kMaxIncomplete) return 1;
  const int most = std::max(1, std::min({members, kMostWriters, kMostParts / shards}));
  return static_cast<int>(std::clamp<std::uint64_t>(shard_bytes / (kLargeState / 2), 1, most));
}

bool CheckpointPlan::IsNewInterval(std::int64_t step) const {
  return step / options_.every != stored_step_ / options_.every;
}

bool CheckpointPlan::IsNeeded(std::int64_t step) const {
  return requested_ || (IsNewInterval(step) && !options_.every_is_default);
}

bool CheckpointPlan::Wants(std::int64_t step, absl::Time now) const {
  if (IsNeeded(step)) return true;
  const absl::Duration since = now - last_;
  return (IsNewInterval(step) || since >= options_.interval) && since >= kTrainingPerCost * cost_;
}

CheckpointPlan::Proposal CheckpointPlan::ProposalFor(std::int64_t step, int position,
                                                     absl::Time now) const {
  // A member whose own writes fail, as for a full disk of its host's, gives way to the next.
  return {.needed = IsNeeded(step),
          .priority = -(own_failures_ * kMaxRanks + position),
          .failures = wrote_last_ ? failures_ : 0,
          .cost = wrote_last_ ? cost_ : absl::ZeroDuration(),
          .since_last = now - last_};
}

bool CheckpointPlan::IsWorthIt(const Proposal& all) {
  return all.needed || all.since_last >= kTrainingPerCost * all.cost;
}

CheckpointPlan::Turn CheckpointPlan::Decide(std::int64_t step, int position, const Proposal& own,
                                            const Proposal& all, absl::Time now) {
  cost_ = all.cost;
  if (!IsWorthIt(all)) return Turn::kNobody;
  stored_step_ = step;
  last_ = now;
  requested_ = next_alone_ = false;
  failures_ = all.failures;
  shared_last_ = all.most_writers > 1;
  wrote_last_ = shared_last_ ? position < all.most_writers : own.priority == all.priority;
  return wrote_last_ ? Turn::kOwn : Turn::kOther;
}

bool CheckpointPlan::NoteResult(bool written, absl::Duration cost) {
  cost_ = cost;
  // One member tries at once what several could not do, and it is that try which counts.
  failures_ = written ? 0 : failures_ + (shared_last_ ? 0 : 1);
  own_failures_ = written ? 0 : own_failures_ + 1;
  return failures_ < kMaxFailures;
}

}  // namespace muster
