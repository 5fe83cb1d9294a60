// How a replica ends a step: the vote, and the comparison of states that may follow it.

#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "worker/replica/first_shard.h"

namespace muster {
namespace {

// So many gradients that leave the state as it began are no accident.
constexpr std::int64_t kCommitsToChange = 200;

}  // namespace

absl::StatusOr<shard::Answer> FirstShardRole::EndStep(const shard::Call& call,
                                                      const shard::EndStep& end) {
  if (follower_ && follower_->in_attempt()) return follower_->EndAttempt(call);
  Outcome outcome = Outcome::kRedo;
  if (call.fault) {
    LeaveQuorum(*call.fault);
  } else {
    const bool is_timed = context_.options.shares_by_speed && late_.empty() && !end.skip;
    balancer_.NoteWork(is_timed ? end.micro_batches : 0, end.work);
    MUSTER_ASSIGN_OR_RETURN(outcome, Vote(end.skip, call.stop, call.writing));
  }
  if (outcome == Outcome::kApply && end.reduced_gradient) ++gradient_commits_;
  // After a failed reduction the program judged unspecified values, so its skip means nothing.
  const bool still_wanted = end.skip && !end.links_failed && outcome == Outcome::kRedo;
  skip_wanted_ = still_wanted ? std::optional(step_) : std::nullopt;
  stop_with_skip_ = still_wanted && call.stop;
  return outcome;
}

absl::StatusOr<MemberMachine::Outcome> FirstShardRole::Vote(bool skip, bool stop, bool writing) {
  const absl::Time now = MonotonicNow();
  if (const auto vote = session_.machine()->Prepare(now, skip, stop)) {
    const auto tally = executor_.links().Vote(
        step_, {.vote = *vote,
                .compare = IsComparisonDue(stop),
                .save = checkpoints_ && !writing && checkpoints_->plan().Wants(step_ + 1, now),
                .writing = writing,
                .stays = !context_.wants_to_leave(),
                .wants_survey = balancer_.WantsSurvey(now),
                .survey = balancer_.Survey()});
    if (tally.ok()) {
      balancer_.HeardVotes(now, tally->wants_survey, tally->survey);
      late_.clear();
      resumed_ = false;
      review_ = *tally;
      // A slow disk makes checkpoints rarer.
      review_->save &= !tally->writing;
      session_.machine()->HeardAllVotes(MonotonicNow(), tally->vote);
    }
    MUSTER_RETURN_IF_ERROR(LeaveOnError(tally.status()));
  }
  Outcome outcome = Outcome::kPending;
  MUSTER_RETURN_IF_ERROR(Await([&](const MemberSession::Access& machine) {
    outcome = machine->outcome();
    if (outcome == Outcome::kApply || outcome == Outcome::kSkip) {
      applied_version_ = machine->version();
    } else {
      executor_.Unlink();
    }
    return outcome != Outcome::kPending;
  }));
  return outcome;
}

// After 1, 2, 4 and so on steps too, so that a difference of the program's making shows early.
bool FirstShardRole::IsComparisonDue(bool stop) const {
  const std::int64_t interval = context_.options.hash_interval;
  if (interval == 0 || (executor_.links().size() == 1 && !initial_hash_)) return false;
  const std::int64_t steps = step_ + 1;
  const std::int64_t since = steps - compared_since_;
  return steps % interval == 0 || steps == total_steps_ || stop ||
         (since < interval && std::has_single_bit(static_cast<std::uint64_t>(since)));
}

// What the last vote asked for, now that the update is applied.
absl::Status FirstShardRole::Review() {
  const std::optional<QuorumLinks::Ballot> review = std::exchange(review_, std::nullopt);
  if (!review || !executor_.linked()) return absl::OkStatus();
  if (checkpoints_ && position_ == 0 && !review->writing)
    checkpoints_->CheckExpected(/*in_new_quorum=*/false);
  if (!review->compare && !review->save && review->stays) return absl::OkStatus();
  step_ = applied_version_->step;
  const bool is_last = review->vote.stop || step_ == total_steps_ || !review->stays;
  const bool saves = is_last ? !review->writing : review->save;
  CheckpointPlan::Proposal own;
  if (saves && checkpoints_)
    own = checkpoints_->plan().ProposalFor(step_, position_, MonotonicNow());
  own.needed |= is_last;
  const bool can_hash =
      context_.options.hash_interval > 0 && (executor_.links().size() > 1 || initial_hash_);
  MUSTER_ASSIGN_OR_RETURN(const auto all, Compare(can_hash && review->compare, own));
  if (!all) return absl::OkStatus();
  if (initial_hash_ && gradient_commits_ >= kCommitsToChange) {
    LeaveQuorum(
        {.kind = Fault::Kind::kUnsound,
         .reason = absl::StrFormat(
             "the state (%s) is still as it began, after %d commits that reduced gradients, so it "
             "is not what the program trains. Change the arrays in place, as `w -= g` does and "
             "`w = w - g` does not, and remove any checkpoints of this run",
             executor_.BufferNames(), gradient_commits_)});
    return absl::OkStatus();
  }
  // Several writers compare their states in the background. The last checkpoint is otherwise for
  // the coordinator to ask for.
  const bool is_shared = all->proposal.most_writers > 1;
  if (!saves || (is_last && !is_shared)) return absl::OkStatus();
  if (!is_shared && !review->compare && executor_.links().size() > 1 &&
      CheckpointPlan::IsWorthIt(all->proposal)) {
    MUSTER_ASSIGN_OR_RETURN(const auto agreed, Compare(can_hash, {}));
    if (!agreed) return absl::OkStatus();
  }
  return checkpoints_ ? WriteCheckpoint(own, all->proposal) : absl::OkStatus();
}

absl::Status FirstShardRole::WriteCheckpoint(const CheckpointPlan::Proposal& own,
                                             const CheckpointPlan::Proposal& all) {
  const auto writers = static_cast<int>(all.most_writers);
  const auto turn = checkpoints_->plan().Decide(step_, position_, own, all, MonotonicNow());
  if (turn == CheckpointPlan::Turn::kNobody) return absl::OkStatus();
  if (turn == CheckpointPlan::Turn::kOther)
    return checkpoints_->WatchOthersWrite(*applied_version_, writers > 1);
  if (writers == 1) return checkpoints_->Write(*applied_version_, {}, RandomId());
  return checkpoints_->Write(*applied_version_, {position_, writers}, generation_);
}

// With no comparisons, the members' states may well differ.
int FirstShardRole::MostWriters() {
  if (!checkpoints_ || context_.options.hash_interval == 0) return 1;
  return checkpoints_->plan().MostWriters(executor_.state_bytes(), executor_.shard().count,
                                          members_);
}

// When the whole job is stopped in a step, its members cannot agree on anything more. But they most
// likely have the same state and choose the same writers, and otherwise the last one writes it all.
absl::Status FirstShardRole::WriteShareOnLeaving() {
  const int writers = MostWriters();
  if (writers == 1 || position_ >= writers || !applied_version_ || IsFresh(*applied_version_))
    return absl::OkStatus();
  return checkpoints_->SaveShare(*applied_version_, {position_, writers}, generation_);
}

// Empty unless the members' states agree, and this one has then left the quorum.
absl::StatusOr<std::optional<QuorumLinks::Comparison>> FirstShardRole::Compare(
    bool hashes, CheckpointPlan::Proposal proposal) {
  QuorumLinks::Comparison own = {.proposal = proposal};
  if (hashes) {
    MUSTER_ASSIGN_OR_RETURN(own.hash, HashState());
  }
  own.proposal.most_writers = MostWriters();  // Here, as a hash shows the state's size.
  const absl::StatusOr<QuorumLinks::Comparison> all = executor_.links().Compare(step_, own);
  MUSTER_RETURN_IF_ERROR(LeaveOnError(all.status()));
  if (!all.ok()) return std::nullopt;
  if (!all->differ) return *all;

  compared_since_ = step_;
  if (own.hash) applied_version_.reset();
  MUSTER_ASSIGN_OR_RETURN(const auto difference, shards_.Run(shard::FindDifference{}));
  executor_.Unlink();
  session_.machine()->FoundDifference(difference.buffers);
  LeaveQuorum({});
  return std::nullopt;
}

absl::StatusOr<std::uint64_t> FirstShardRole::HashState() {
  MUSTER_ASSIGN_OR_RETURN(const shard::Hashed all, shards_.Run(shard::Hash{}));
  session_.machine()->Hashed(all.hash);
  if (initial_hash_ != all.hash) initial_hash_.reset();
  return all.hash;
}

}  // namespace muster
