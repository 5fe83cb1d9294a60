// The part of LeaderRole that ends a step, and compares the members' states.

#include <bit>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/time.h"
#include "worker/replica/first_shard.h"

namespace muster {
namespace {

// So many gradients that leave the state as it began are no accident.
constexpr std::int64_t kCommitsToChange = 200;

}  // namespace

absl::StatusOr<Order> LeaderRole::EndStep(const Report& call) {
  Order answer = {.kind = Order::Kind::kOutcome, .outcome = Outcome::kRedo};
  if (call.fault) {
    LeaveQuorum(*call.fault);
  } else {
    MUSTER_ASSIGN_OR_RETURN(answer.outcome, Vote(call));
  }
  if (answer.outcome == Outcome::kApply && call.reduced_gradient) ++gradient_commits_;
  // After a failed reduction the program judged unspecified values, so its skip means nothing.
  const bool still_wanted = call.skip && !call.spoilt && answer.outcome == Outcome::kRedo;
  skip_wanted_ = still_wanted ? std::optional(step_) : std::nullopt;
  stop_with_skip_ = still_wanted && call.stop;
  return answer;
}

absl::StatusOr<MemberMachine::Outcome> LeaderRole::Vote(const Report& call) {
  const absl::Time now = MonotonicNow();
  if (const auto vote = session_.machine()->Prepare(now, call.skip, call.stop)) {
    const auto tally = worker_.links().Vote(
        step_, {.vote = *vote,
                .compare = IsComparisonDue(call.stop),
                .save = checkpoints_ && !call.writing && checkpoints_->plan().Wants(step_ + 1, now),
                .writing = call.writing});
    if (tally.ok()) {
      review_ = *tally;
      // A slow disk makes checkpoints rarer, and the last one is for the coordinator to ask for.
      review_->save &= !tally->writing && !tally->vote.stop && step_ + 1 != total_steps_;
      session_.machine()->HeardAllVotes(MonotonicNow(), tally->vote);
    } else {
      MUSTER_RETURN_IF_ERROR(worker_.Absorb(tally.status()));
      LeaveQuorum();
    }
  }
  Outcome outcome = Outcome::kPending;
  MUSTER_RETURN_IF_ERROR(Await([&](const MemberSession::Access& machine) {
    outcome = machine->outcome();
    if (outcome == Outcome::kApply || outcome == Outcome::kSkip) {
      intact_ = machine->version();
    } else {
      worker_.Unlink();
    }
    return outcome != Outcome::kPending;
  }));
  return outcome;
}

// After 1, 2, 4 and so on steps too, so that a difference of the program's making shows early.
bool LeaderRole::IsComparisonDue(bool stop) const {
  const std::int64_t interval = context_.options.hash_interval;
  if (interval == 0 || (worker_.links().size() == 1 && !initial_hash_)) return false;
  const std::int64_t steps = step_ + 1;
  const std::int64_t since = steps - compared_since_;
  return steps % interval == 0 || steps == total_steps_ || stop ||
         (since < interval && std::has_single_bit(static_cast<std::uint64_t>(since)));
}

// What the last vote asked for, now that the update is applied.
absl::Status LeaderRole::Review() {
  const std::optional<QuorumLinks::Ballot> review = std::exchange(review_, std::nullopt);
  if (!review || !(review->compare || review->save) || !worker_.linked()) return absl::OkStatus();
  const Version version = *intact_;
  step_ = version.step;
  const bool saves = review->save && checkpoints_;
  const CheckpointPlan::Bid own =
      saves ? checkpoints_->plan().BidFor(step_, position_, MonotonicNow()) : CheckpointPlan::Bid{};
  MUSTER_ASSIGN_OR_RETURN(const std::optional<CheckpointPlan::Bid> all,
                          Compare(worker_.links().size() > 1 || initial_hash_, own));
  if (!all) {
    LeaveQuorum();
  } else if (initial_hash_ && gradient_commits_ >= kCommitsToChange) {
    LeaveQuorum(
        {.kind = Fault::Kind::kUnsound,
         .reason = absl::StrFormat(
             "the state (%s) is still as it began, after %d commits that reduced gradients, so it "
             "is not what the program trains. Change the arrays in place, as `w -= g` does and "
             "`w = w - g` does not, and remove any checkpoints of this run",
             worker_.BufferNames(), gradient_commits_)});
  } else if (saves) {
    const auto turn = checkpoints_->plan().Decide(step_, own, *all, MonotonicNow());
    if (turn == CheckpointPlan::Turn::kOwn) return checkpoints_->Write(version);
    if (turn == CheckpointPlan::Turn::kOther) checkpoints_->NoteOthersWrite(version);
  }
  return absl::OkStatus();
}

// Gives the members' bids if their states agree. Otherwise the links have closed.
absl::StatusOr<std::optional<CheckpointPlan::Bid>> LeaderRole::Compare(bool hashes,
                                                                       CheckpointPlan::Bid bid) {
  QuorumLinks::Comparison own = {.bid = bid};
  if (hashes && context_.options.hash_interval > 0) {
    MUSTER_ASSIGN_OR_RETURN(own.hash, HashState());
  }
  const absl::StatusOr<QuorumLinks::Comparison> all = worker_.links().Compare(step_, own);
  MUSTER_RETURN_IF_ERROR(worker_.Absorb(all.status()));
  if (!all.ok()) return std::nullopt;
  if (!all->differ) return all->bid;

  compared_since_ = step_;
  if (own.hash) intact_.reset();
  MUSTER_ASSIGN_OR_RETURN(const Report report, Have({.kind = Order::Kind::kFindDifference}));
  worker_.Unlink();
  session_.machine()->FoundDifference(report.buffers);
  return std::nullopt;
}

absl::StatusOr<std::uint64_t> LeaderRole::HashState() {
  MUSTER_ASSIGN_OR_RETURN(const Report all, Have({.kind = Order::Kind::kHash}));
  session_.machine()->Hashed(all.hash);
  if (initial_hash_ != all.hash) initial_hash_.reset();
  return all.hash;
}

// Tells the machine why the worker has closed its links.
void LeaderRole::LeaveQuorum() {
  Fault fault = worker_.TakeFault().value_or(Fault{});
  const MemberSession::Access machine = session_.machine();
  if (fault.kind == Fault::Kind::kLocal) {
    // A restart may cure it. To stay would only end quorum after quorum for the others.
    local_error_.Update(absl::AbortedError(fault.reason));
    machine->RequestLeave(Departure::kError);
  }
  machine->Fail(MonotonicNow(), std::move(fault));
}

void LeaderRole::LeaveQuorum(Fault fault) {
  worker_.Fail(std::move(fault));
  LeaveQuorum();
}

}  // namespace muster
