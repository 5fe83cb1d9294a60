// The part of LeaderRole that ends a step.

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "job/leader.h"

namespace muster {

absl::StatusOr<Order> LeaderRole::EndStep(const Report& call) {
  Order answer = {.kind = Order::Kind::kOutcome, .outcome = Outcome::kRedo};
  if (call.fault) {
    worker_.Fail(*call.fault);
    LeaveQuorum();
  } else {
    MUSTER_ASSIGN_OR_RETURN(answer.outcome, Vote(call.skip));
  }
  // After a failed reduction the program judged unspecified values, so its skip means nothing.
  const bool still_wanted = call.skip && !call.spoilt && answer.outcome == Outcome::kRedo;
  skip_wanted_ = still_wanted ? std::optional(step_) : std::nullopt;
  return answer;
}

absl::StatusOr<MemberMachine::Outcome> LeaderRole::Vote(bool skip) {
  const std::int64_t interval = context_.options.hash_interval;
  std::optional<std::uint64_t> hash;
  if (interval > 0 && worker_.links().size() > 1 &&
      ((step_ + 1) % interval == 0 || step_ + 1 == total_steps_)) {
    MUSTER_ASSIGN_OR_RETURN(hash, HashState());
  }
  if (const auto vote = session_.machine()->Prepare(MonotonicNow(), skip)) {
    MUSTER_RETURN_IF_ERROR(Tally(*vote, hash));
    if (!worker_.linked()) LeaveQuorum();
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

absl::Status LeaderRole::Tally(const MemberMachine::Vote& vote, std::optional<std::uint64_t> hash) {
  const absl::StatusOr<QuorumLinks::Tally> tally = worker_.links().Vote(step_, vote, hash);
  if (!tally.ok()) return worker_.Absorb(tally.status());
  if (!tally->hashes_differ) {
    session_.machine()->HeardAllVotes(MonotonicNow(), tally->votes);
    return absl::OkStatus();
  }

  if (!hash) {
    MUSTER_ASSIGN_OR_RETURN(hash, HashState());
  }
  const absl::StatusOr<std::vector<ReplicaId>> minority = worker_.links().FindMinority(*hash);
  if (!minority.ok()) return worker_.Absorb(minority.status());
  const bool in_minority = std::ranges::binary_search(*minority, ReplicaId{worker_.rank()});
  std::string reason = absl::StrFormat(
      "the state of %s differs from the others' before step %d; it must change only after a "
      "commit, and in the same way on every replica",
      HumanRanks(*minority), step_);
  if (in_minority) {
    LogWarning(absl::StrFormat("rank %d heals, as %s", worker_.rank(), reason));
    intact_.reset();
  }
  session_.machine()->FoundDivergence(in_minority, std::move(reason));
  return absl::OkStatus();
}

absl::StatusOr<std::uint64_t> LeaderRole::HashState() {
  MUSTER_ASSIGN_OR_RETURN(const Report all, Have({.kind = Order::Kind::kHash}));
  return all.hash;
}

// Tells the machine why the worker has closed its links.
void LeaderRole::LeaveQuorum() {
  session_.machine()->Fail(MonotonicNow(), worker_.TakeFault().value_or(Fault{}));
}

}  // namespace muster
