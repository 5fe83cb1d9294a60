#include "worker/replica/follower.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"

namespace muster {
namespace {

using Kind = shard::Follow::Kind;
using Outcome = MemberMachine::Outcome;

constexpr int kMostTries = 3;
// The members hardly feel a heal that is this small or quick, so no step is replayed for it.
constexpr std::uint64_t kSmallState = std::uint64_t{4} << 20U;
constexpr absl::Duration kQuickHeal = absl::Milliseconds(50);
constexpr absl::Duration kQuickResults = absl::Milliseconds(100);
// Nothing wakes a wait for a step when the coordinator answers.
constexpr absl::Duration kPoll = absl::Milliseconds(5);
// For the last step's results, before the members go on and this replica follows later.
constexpr absl::Duration kTimeToArrive = absl::Milliseconds(10);

shard::BeginStep BeginningOf(const step_log::Attempt& attempt, shard::Role role) {
  // A program may index by its position, and often logs and saves at position 0.
  return {.step = attempt.step,
          .role = role,
          .members = attempt.members,
          .position = std::max(attempt.members - 1, 1),
          .shares = {.active = attempt.active},
          .quorum = attempt.quorum,
          .starts_quorum = attempt.starts_quorum != 0,
          .resumed = attempt.resumed != 0};
}

}  // namespace

absl::StatusOr<bool> Follower::Ask() {
  MemberSession::Access machine = context_.session.machine();
  do {
    machine->AskToFollow(MonotonicNow(), context_.addresses);
    while (!machine->follow_answer() && !machine->ended() && !context_.wants_to_leave())
      machine.Wait(MonotonicNow() + absl::Milliseconds(100));
  } while (machine->follow_answer() && !machine->ended() &&
           machine->follow_answer()->kind == FollowAnswer::Kind::kAskAgain);
  following_ = machine->may_follow();
  if (!following_) machine->StopFollowing();
  return machine->follow_answer() && machine->follow_answer()->kind != FollowAnswer::Kind::kStart;
}

absl::Status Follower::Fetch() {
  MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<Cancellation> cancellation, Cancellation::Create());
  shard::Follow command = {.kind = Kind::kFetch, .round = ++context_.round};
  std::optional<Version> before;
  {
    MemberSession::Access machine = context_.session.machine();
    machine.CancelWhenUnfollowed(cancellation);
    command.ticket = machine->ticket();
    command.sources = machine->follow_answer()->sources;
    before = machine->version();
    machine->SetVersion(std::nullopt);
  }
  const AllShards& shards = context_.shards;
  shards.control->Watch(command.round, cancellation);
  shards.control->Send(command);
  MUSTER_ASSIGN_OR_RETURN(first_, shards.Collect(shards.executor.Follow(command, cancellation)));
  if (!first_.attempt) first_.error.Update(absl::DataLossError("a rank was sent no state"));
  if (first_.overwritten) step_.reset();
  if (!first_.error.ok()) {
    if (!first_.overwritten) context_.session.machine()->SetVersion(before);
    return Retry(first_.error);
  }
  is_fed_ = true;
  step_ = committed_ = pass_end_ = first_.attempt->step;
  pass_steps_ = 0;
  report_ = {first_.bytes, command.sources, first_.duration, first_.skipped_bytes};
  replays_ = first_.bytes >= kSmallState && first_.duration >= kQuickHeal;
  context_.session.machine()->NoteFollowed(*step_);
  LogDebug(absl::StrFormat("rank %d: follows the job from step %d, having fetched %s in %s",
                           shards.executor.rank(), *step_, HumanBytes(first_.bytes),
                           HumanDuration(first_.duration)));
  return absl::OkStatus();
}

// A source may have died, or the warm-up may have taken so long that a newer state is nearer.
absl::Status Follower::Retry(const absl::Status& cause) {
  bool is_asked = false;
  bool may_follow = false;
  {
    const MemberSession::Access machine = context_.session.machine();
    is_asked = machine->follow_answer()->kind == FollowAnswer::Kind::kAskAgain;
    may_follow = machine->may_follow();
  }
  LogDebug(absl::StrFormat("rank %d: its feeds have ended: %s", context_.shards.executor.rank(),
                           cause.message()));
  if (context_.wants_to_leave() || !(may_follow || is_asked)) return Stop();
  const bool may_pass = is_asked || absl::IsUnavailable(cause) ||
                        (absl::IsResourceExhausted(cause) && is_fed_ && pass_steps_ == 0);
  // A try that never met its sources is not counted if it was the coordinator that ended it.
  if (first_.attempt || !is_asked) ++tries_;
  if (!may_pass || has_joined_ || tries_ >= kMostTries) return Stop(std::string(cause.message()));
  MUSTER_RETURN_IF_ERROR(Stop());
  return Ask().status();
}

absl::StatusOr<std::optional<shard::BeginStep>> Follower::Next(std::optional<std::int64_t> until) {
  while (following_) {
    if (!is_fed_) {
      MUSTER_RETURN_IF_ERROR(Fetch());
      continue;
    }
    if (until == step_) break;
    if (!until) {
      MUSTER_ASSIGN_OR_RETURN(const bool has_come, HasTurnCome());
      if (has_come) break;
      if (!is_fed_) continue;
    } else if (context_.session.machine()->interruption()) {
      break;
    }
    if (!std::exchange(is_warm_, true)) {
      attempt_.emplace();
      return BeginningOf(*first_.attempt, shard::Role::kWarmUp);
    }
    if (!replays_) {
      MUSTER_RETURN_IF_ERROR(Stop());
      break;
    }

    const bool waits = has_joined_ || *step_ < committed_;
    MUSTER_ASSIGN_OR_RETURN(
        shard::Followed next,
        context_.shards.Run(shard::Follow{Kind::kAwaitStep, waits ? kPoll : absl::ZeroDuration()}));
    committed_ = next.committed;
    if (next.error.ok() && next.attempt && next.attempt->step != step_)
      next.error = absl::UnavailableError("its sources have gone on from another state");
    if (!next.error.ok()) {
      MUSTER_RETURN_IF_ERROR(Retry(next.error));
    } else if (!next.attempt) {
      has_joined_ |= *step_ >= next.committed;
      if (!until && announced_at_ && MonotonicNow() >= *announced_at_ + kTimeToArrive) break;
    } else if (const absl::Status behind = CheckProgress(next.committed); !behind.ok()) {
      MUSTER_RETURN_IF_ERROR(Stop(std::string(behind.message())));
    } else if (next.attempt->unseen != 0) {
      MUSTER_RETURN_IF_ERROR(context_.shards.Run(shard::Follow{Kind::kDropStep}).status());
      ++*step_;
    } else {
      attempt_ = next;
      return BeginningOf(*next.attempt, shard::Role::kLearner);
    }
  }
  announced_at_.reset();
  return std::nullopt;
}

// Joins once this replica has caught up, and again whenever a quorum has ended before it was
// entered. Returns the first step of the quorum that it is to enter, once that is announced.
std::optional<std::int64_t> Follower::Join() {
  const MemberSession::Access machine = context_.session.machine();
  if (machine->quorum() && !machine->interruption()) return machine->quorum()->header.base.step;
  if (has_joined_) machine->Advance(MonotonicNow(), context_.total_steps);
  return std::nullopt;
}

// Whether the machine must go on.
absl::StatusOr<bool> Follower::HasTurnCome() {
  if (!context_.session.machine()->may_follow()) {
    MUSTER_RETURN_IF_ERROR(Retry(absl::CancelledError("the job has changed")));
    return !following_;
  }
  const std::optional<std::int64_t> first_step = Join();
  announced_at_ = first_step ? std::optional(announced_at_.value_or(MonotonicNow())) : std::nullopt;
  return first_step && step_ >= first_step;
}

absl::Status Follower::JoinWhileWaiting() {
  // The members then wait until their results have got here.
  const auto sent =
      static_cast<double>(std::max<std::uint64_t>(first_.bytes - first_.skipped_bytes, 1));
  const absl::Duration delay = first_.duration * (static_cast<double>(first_.usual_bytes) / sent);
  if (context_.shards.control->size() > 0 || (replays_ && delay > kQuickResults))
    return absl::OkStatus();
  for (absl::Duration wait;; wait = kPoll) {
    MUSTER_ASSIGN_OR_RETURN(const shard::Followed next,
                            context_.shards.Run(shard::Follow{Kind::kAwaitStep, wait}));
    if (!next.error.ok() || next.attempt) return next.error;
    has_joined_ |= *step_ >= next.committed;
    const bool may_follow = context_.session.machine()->may_follow();
    if (!may_follow || *step_ >= Join().value_or(*step_ + 1))
      return absl::AbortedError("the members have left that attempt");
  }
}

absl::Status Follower::CheckProgress(std::int64_t committed) {
  if (*step_ < pass_end_) return absl::OkStatus();
  const std::int64_t behind = committed - *step_;
  const std::int64_t before = std::exchange(pass_steps_, behind);
  pass_end_ = committed;
  // Whole steps are too coarse a measure for one that is nearly there.
  constexpr int kMostSlowPasses = 8;
  if (before == 0 || has_joined_ || 4 * behind <= 3 * before ||
      (behind <= 2 && ++slow_passes_ <= kMostSlowPasses)) {
    return absl::OkStatus();
  }
  return absl::DeadlineExceededError(absl::StrFormat(
      "it does not catch up: the members took %d steps while it replayed %d", behind, before));
}

absl::StatusOr<Outcome> Follower::EndAttempt(const shard::Call& call) {
  const shard::Followed attempt = *std::exchange(attempt_, std::nullopt);
  const bool warms_up = !attempt.attempt;
  std::optional<std::string> objection;
  if (call.fault) objection = call.fault->reason;
  if (!objection && std::get<shard::EndStep>(call.kind).skip && !attempt.skipped)
    objection = "with an empty share it skips a step that the members took";
  if (warms_up) {
    MUSTER_RETURN_IF_ERROR(context_.shards.Run(shard::Follow{Kind::kRewind}).status());
    return Outcome::kRedo;
  }
  if (objection) {
    MUSTER_RETURN_IF_ERROR(Stop(*std::move(objection)));
    return Outcome::kRedo;
  }
  MUSTER_RETURN_IF_ERROR(context_.shards.Run(shard::Follow{Kind::kDropStep}).status());
  context_.session.machine()->NoteFollowed(++*step_);
  return attempt.skipped ? Outcome::kSkip : Outcome::kApply;
}

absl::Status Follower::Stop(std::string why) {
  {
    MemberSession::Access machine = context_.session.machine();
    machine.CancelWhenUnfollowed(nullptr);
    machine->StopFollowing(std::move(why));
  }
  attempt_.reset();
  following_ = is_fed_ = false;
  return context_.shards.Run(shard::Follow{Kind::kStop}).status();
}

}  // namespace muster
