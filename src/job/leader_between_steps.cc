// The part of LeaderRole that joins quorums, heals, and reads and writes checkpoints.

#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "job/leader.h"
#include "job/member_list.h"

namespace muster {
namespace {

// Nothing wakes a wait for a signal.
constexpr absl::Duration kLeavePoll = absl::Milliseconds(100);
// A leaver that is not let go by then may be losing its coordinator too, so it saves the state.
constexpr absl::Duration kPromptRelease = absl::Seconds(2);

}  // namespace

absl::StatusOr<Order> LeaderRole::AdvanceToStep(const Report& call) {
  if (call.kind == Report::Kind::kLeave) {
    session_.machine()->RequestLeave();
  } else if (!std::exchange(total_steps_, call.total_steps)) {
    MUSTER_RETURN_IF_ERROR(Resume());
  }
  if (IsCheckpointDue(call.writing)) MUSTER_RETURN_IF_ERROR(Write());

  while (true) {
    MUSTER_ASSIGN_OR_RETURN(const Directive directive, AwaitDirective());
    if (directive == Directive::kEnd) return End();
    if (directive == Directive::kEnter) {
      MUSTER_RETURN_IF_ERROR(Enter());
    } else if (std::exchange(skip_agreed_, false)) {
      MUSTER_RETURN_IF_ERROR(Vote(/*skip=*/true).status());
    } else {
      return Order{.kind = Order::Kind::kStep, .step = step_};
    }
  }
}

absl::StatusOr<MemberMachine::Directive> LeaderRole::AwaitDirective() {
  Directive directive = Directive::kWait;
  MUSTER_RETURN_IF_ERROR(Await([&](MemberSession::Access& machine) {
    directive = machine->Advance(MonotonicNow(), total_steps_.value_or(kMaxSteps));
    if (directive == Directive::kStep) {
      step_ = machine->version()->step;
    } else {
      machine.Guard(nullptr);
      worker_.Unlink();
    }
    return directive != Directive::kWait;
  }));
  return directive;
}

// Every wait for the coordinator, during which the program's memory must hold `intact_`.
absl::Status LeaderRole::Await(absl::FunctionRef<bool(MemberSession::Access&)> done) {
  std::optional<absl::Time> save_at;
  while (true) {
    {
      MemberSession::Access machine = session_.machine();
      if (done(machine)) return absl::OkStatus();
      if (save_at && MonotonicNow() >= *save_at) {
        save_at = absl::InfiniteFuture();
      } else {
        if (context_.wants_to_leave()) machine->LeaveAfterStep();
        if (machine->leaving() && !save_at) save_at = MonotonicNow() + kPromptRelease;
        machine.Wait(MonotonicNow() + kLeavePoll);
        continue;
      }
    }
    MUSTER_RETURN_IF_ERROR(WriteIfMissing(position_));
  }
}

absl::Status LeaderRole::Enter() {
  absl::StatusOr<std::shared_ptr<Cancellation>> cancellation = Cancellation::Create();
  Order enter = {.kind = Order::Kind::kEnter, .round = ++round_};
  {
    MemberSession::Access machine = session_.machine();
    enter.quorum = machine->quorum();
    enter.position = machine->position();
    if (cancellation.ok()) machine.Guard(*cancellation);
  }
  if (enter.quorum == nullptr) return absl::OkStatus();  // The job has just ended.

  position_ = enter.position;
  MUSTER_RETURN_IF_ERROR(cancellation.ok() ? LinkAndHeal(enter, *std::move(cancellation))
                                           : worker_.Absorb(cancellation.status()));
  if (worker_.linked()) {
    session_.machine()->Entered();
  } else {
    LeaveQuorum();
  }
  return absl::OkStatus();
}

absl::Status LeaderRole::LinkAndHeal(Order& enter, std::shared_ptr<Cancellation> cancellation) {
  if (enter.quorum->relayed) {
    const ListRelay relay = {enter.quorum, session_.machine()->referral(),
                             ReplicaId{worker_.rank()}, cancellation.get()};
    const auto listed = RelayMemberList(worker_.listener(), worker_.link_options(), relay);
    if (!listed.ok()) return worker_.Absorb(listed.status());
    enter.quorum = *listed;
  }
  crew_->Watch(enter.round, cancellation);
  MUSTER_RETURN_IF_ERROR(worker_.Link(enter, std::move(cancellation)));
  if (!worker_.linked()) return absl::OkStatus();
  if (crew_->size() > 0) {
    auto addresses = worker_.links().ExchangeLines(follower_addresses_, crew_->size());
    if (!addresses.ok()) return worker_.Absorb(addresses.status());
    enter.addresses = *std::move(addresses);
  }

  const bool heals = worker_.links().heals();
  const absl::Time start = MonotonicNow();
  HealReport healed = {.sources = worker_.links().Partners()};
  if (heals) {
    intact_.reset();
    session_.machine()->BeginHeal();
  }
  MUSTER_ASSIGN_OR_RETURN(Report report, Have(enter));
  if (report.fault) {
    worker_.Fail(*std::move(report.fault));
    return absl::OkStatus();
  }
  if (heals) {
    healed.bytes = report.bytes;
    healed.skipped_bytes = report.skipped_bytes;
    healed.duration = MonotonicNow() - start;
    LogDebug(absl::StrFormat("rank %d: healed %s in %s", worker_.rank(), HumanBytes(healed.bytes),
                             HumanDuration(healed.duration)));
    intact_ = enter.quorum->header.base;
    session_.machine()->Healed(MonotonicNow(), std::move(healed));
  }

  const absl::StatusOr<bool> skip =
      worker_.links().AwaitAll(report.bytes, skip_wanted_ == enter.quorum->header.base.step);
  skip_agreed_ = skip.value_or(false);
  return worker_.Absorb(skip.status());
}

absl::StatusOr<Order> LeaderRole::End() {
  Order end = {.kind = Order::Kind::kEnd, .step = intact_ ? intact_->step : step_};
  std::optional<int> turns;  // Set if no replica may be left to write the state.
  {
    const MemberSession::Access machine = session_.machine();
    end.end = machine->end_status();
    end.others_have_state = machine->others_have_state();
    // These errors say that the job has failed or is out of reach, and nothing against this state.
    if (machine->finished() || absl::IsAborted(end.end) || absl::IsUnavailable(end.end) ||
        absl::IsDeadlineExceeded(end.end)) {
      turns = position_;
    }
    if (machine->last_holder()) turns = 0;
    if (end.end.ok() && !machine->finished()) end.end = LeftError(end.step);
  }
  if (turns) MUSTER_RETURN_IF_ERROR(WriteIfMissing(*turns));
  if (plan_) MUSTER_RETURN_IF_ERROR(Have({.kind = Order::Kind::kFlush}).status());
  return end;
}

absl::Status LeaderRole::Resume() {
  if (!plan_) return absl::OkStatus();
  const auto read = [this](CheckpointId id) {
    const auto report = Have({.kind = Order::Kind::kRead, .step = id.step, .tag = id.tag});
    return report.ok() ? report->damage : report.status();
  };
  MUSTER_ASSIGN_OR_RETURN(const std::optional<std::int64_t> step,
                          plan_->Resume(context_.options.initial_step, *total_steps_, read));
  step_ = step.value_or(0);
  session_.machine()->SetInitialStep(step);
  return absl::OkStatus();
}

// A disk that is slower than the interval makes checkpoints rarer, and never holds up a step.
bool LeaderRole::IsCheckpointDue(bool writing) {
  if (!plan_ || !intact_ || position_ != 0 || !plan_->IsUnsaved(*intact_)) return false;
  return intact_->step == total_steps_ || (!writing && plan_->IsDue(intact_->step));
}

absl::Status LeaderRole::Write() {
  const CheckpointId id = plan_->Begin(*intact_);
  return Have({.kind = Order::Kind::kWrite, .step = id.step, .tag = id.tag}).status();
}

// It goes by the folder, since an earlier write may have failed, or another member may have made
// it.
absl::Status LeaderRole::WriteIfMissing(int turns) {
  if (!plan_ || !intact_) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(Have({.kind = Order::Kind::kFlush}).status());
  MUSTER_ASSIGN_OR_RETURN(const bool missing,
                          plan_->IsMissing(*intact_, turns, context_.options.shutdown_timeout));
  return missing ? Write() : absl::OkStatus();
}

}  // namespace muster
