#include "worker/replica/checkpoint_plan.h"

#include "base/limits.h"

namespace muster {
namespace {

// Training for every second of a checkpoint's cost. The margin over 100 is for the comparison.
constexpr int kTrainingPerCost = 150;

}  // namespace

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

CheckpointPlan::Turn CheckpointPlan::Decide(std::int64_t step, const Proposal& own,
                                            const Proposal& all, absl::Time now) {
  cost_ = all.cost;
  if (!all.needed && all.since_last < kTrainingPerCost * all.cost) return Turn::kNobody;
  stored_step_ = step;
  last_ = now;
  requested_ = false;
  failures_ = all.failures;
  wrote_last_ = own.priority == all.priority;
  return wrote_last_ ? Turn::kOwn : Turn::kOther;
}

bool CheckpointPlan::NoteResult(bool written, absl::Duration cost) {
  cost_ = cost;
  failures_ = written ? 0 : failures_ + 1;
  own_failures_ = written ? 0 : own_failures_ + 1;
  return failures_ < kMaxFailures;
}

}  // namespace muster
