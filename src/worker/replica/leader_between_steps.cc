// The part of LeaderRole that joins quorums, heals, and reads and writes checkpoints.

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "state/checkpoint/stop_record.h"
#include "worker/replica/first_shard.h"
#include "worker/replica/member_list.h"

namespace muster {
namespace {

// Nothing wakes a wait for a signal.
constexpr absl::Duration kLeavePoll = absl::Milliseconds(100);
// A leaver that is not let go by then may be losing its coordinator too, so it saves the state.
constexpr absl::Duration kPromptRelease = absl::Seconds(2);
// So many members lock the folder, so that a large job does not fill it with their files.
constexpr int kLockHolders = 8;

bool IsFresh(const Version& version) { return version.quorum == QuorumId{}; }

}  // namespace

absl::StatusOr<Order> LeaderRole::AdvanceToStep(const Report& call) {
  const bool leaves = call.kind == Report::Kind::kLeave;
  if (!leaves && !std::exchange(total_steps_, call.total_steps)) MUSTER_RETURN_IF_ERROR(Resume());
  if (call.stop) session_.machine()->Stop(MonotonicNow());
  if (leaves) session_.machine()->RequestLeave(call.departure);
  if (call.fault) LeaveQuorum(*call.fault);
  if (!call.writing) MUSTER_RETURN_IF_ERROR(NoteWrite());
  while (true) {
    MUSTER_RETURN_IF_ERROR(Review());
    MUSTER_ASSIGN_OR_RETURN(const Directive directive, AwaitDirective());
    switch (directive) {
      case Directive::kEnter:
        MUSTER_RETURN_IF_ERROR(Enter());
        break;
      case Directive::kHash:
        MUSTER_RETURN_IF_ERROR(HashState().status());
        break;
      case Directive::kSave:
        MUSTER_RETURN_IF_ERROR(Save());
        break;
      case Directive::kLoad:
        MUSTER_RETURN_IF_ERROR(Load());
        break;
      case Directive::kStep:
        if (!std::exchange(skip_agreed_, false)) {
          return Order{.kind = Order::Kind::kStep,
                       .step = step_,
                       .watches_gradients = initial_hash_.has_value()};
        }
        MUSTER_RETURN_IF_ERROR(
            Vote({.skip = true, .writing = call.writing, .stop = stop_with_skip_}).status());
        break;
      case Directive::kWait:
      case Directive::kEnd:
        return End();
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
      // Or another replica's ranks would wait on their links for a step that never comes.
      if (worker_.linked()) crew_->Send(Order{.kind = Order::Kind::kUnlink});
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
    Departure departure = Departure::kAsked;
    {
      MemberSession::Access machine = session_.machine();
      const bool is_done = done(machine);
      if (!machine->ended()) intact_ = machine->suspect() ? std::nullopt : machine->version();
      if (is_done) return absl::OkStatus();
      departure = machine->departure();
      if (!save_at || MonotonicNow() < *save_at) {
        if (context_.wants_to_leave()) machine->LeaveAfterStep();
        if (machine->leaving() && !save_at && departure != Departure::kBreak) {
          save_at = MonotonicNow() + kPromptRelease;
        }
        machine.Wait(MonotonicNow() + kLeavePoll);
        continue;
      }
    }
    save_at = absl::InfiniteFuture();
    if (checkpoints_ && intact_ && !IsFresh(*intact_)) {
      MUSTER_RETURN_IF_ERROR(checkpoints_->Save(*intact_, position_).status());
    }
    if (departure == Departure::kError) session_.Abandon(absl::CancelledError("it has failed"));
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
  run_ = enter.quorum->header.run;
  if (absl::Status error = LockFolder(*enter.quorum); !error.ok()) {
    if (IsInterrupted(error)) return error;
    // If the job has trained in this folder, it is the other one that has to give way.
    const bool fatal = absl::IsAlreadyExists(error) && IsFresh(enter.quorum->header.base);
    LeaveQuorum({.kind = fatal ? Fault::Kind::kFatal : Fault::Kind::kLocal,
                 .reason = std::string(error.message())});
    return absl::OkStatus();
  }
  MUSTER_RETURN_IF_ERROR(cancellation.ok() ? Link(enter, *std::move(cancellation))
                                           : worker_.Absorb(cancellation.status()));
  if (worker_.linked()) MUSTER_RETURN_IF_ERROR(Transfer(*enter.quorum));
  if (!worker_.linked()) {
    LeaveQuorum();
    return absl::OkStatus();
  }
  const Version& base = enter.quorum->header.base;
  if (IsFresh(base)) {
    compared_since_ = base.step;
    LogResumption(*enter.quorum);
  }
  if (base.step == 0 && context_.options.hash_interval > 0) {
    MUSTER_ASSIGN_OR_RETURN(initial_hash_, HashState());
    gradient_commits_ = 0;
  }
  if (checkpoints_ && position_ == 0) checkpoints_->CheckOthersWrite();
  session_.machine()->Entered();
  return absl::OkStatus();
}

absl::Status LeaderRole::LockFolder(const Quorum& quorum) {
  if (!checkpoints_ || position_ >= kLockHolders) return absl::OkStatus();
  absl::Status error = checkpoints_->Lock(quorum.header.run);
  if (error.ok() || absl::IsAlreadyExists(error) || IsInterrupted(error)) return error;
  // A folder that is out of reach for a while costs a checkpoint at most.
  LogDebug(error.message());
  return absl::OkStatus();
}

absl::Status LeaderRole::Link(Order& enter, std::shared_ptr<Cancellation> cancellation) {
  if (enter.quorum->relayed) {
    const ListRelay relay = {enter.quorum, session_.machine()->referral(),
                             ReplicaId{worker_.rank()}, cancellation.get()};
    const auto listed = RelayMemberList(worker_.listener(), worker_.link_options(), relay);
    if (!listed.ok()) return worker_.Absorb(listed.status());
    enter.quorum = *listed;
  }
  crew_->Watch(enter.round, cancellation);
  MUSTER_RETURN_IF_ERROR(worker_.Link(enter, std::move(cancellation)));
  if (!worker_.linked() || crew_->size() == 0) return absl::OkStatus();
  auto addresses = worker_.links().ExchangeLines(follower_addresses_, crew_->size());
  if (!addresses.ok()) return worker_.Absorb(addresses.status());
  enter.addresses = *std::move(addresses);
  MUSTER_ASSIGN_OR_RETURN(Report report, Have(enter));
  if (report.fault) worker_.Fail(*std::move(report.fault));
  return absl::OkStatus();
}

absl::Status LeaderRole::Transfer(const Quorum& quorum) {
  const Version& base = quorum.header.base;
  const bool heals = worker_.links().heals();
  step_ = base.step;
  Report report;
  if (worker_.links().anyone_heals()) {
    // Stripes from sources that differ would make a state that none of them has.
    MUSTER_ASSIGN_OR_RETURN(const auto agreed,
                            Compare(!heals && worker_.links().holders() > 1, {}));
    if (!agreed) return absl::OkStatus();

    const absl::Time start = MonotonicNow();
    std::vector<ReplicaId> sources = worker_.links().Partners();
    if (heals) {
      intact_.reset();
      session_.machine()->BeginHeal();
    }
    MUSTER_ASSIGN_OR_RETURN(report, Have({.kind = Order::Kind::kTransfer}));
    if (report.fault) {
      if (heals && !report.overwritten) session_.machine()->CancelHeal();
      worker_.Fail(*std::move(report.fault));
      return absl::OkStatus();
    }
    if (heals) {
      HealReport healed = {report.bytes, std::move(sources), MonotonicNow() - start,
                           report.skipped_bytes};
      LogDebug(absl::StrFormat("rank %d: healed %s in %s", worker_.rank(), HumanBytes(healed.bytes),
                               HumanDuration(healed.duration)));
      intact_ = base;
      session_.machine()->Healed(MonotonicNow(), std::move(healed));
    }
  }
  const absl::StatusOr<bool> skip =
      worker_.links().AwaitAll(report.bytes, skip_wanted_ == base.step);
  skip_agreed_ = skip.value_or(false);
  stop_with_skip_ &= skip_wanted_ == base.step;
  return worker_.Absorb(skip.status());
}

absl::StatusOr<Order> LeaderRole::End() {
  Order end = {.kind = Order::Kind::kEnd};
  bool finished = false;
  std::optional<int> turns;  // Set if no replica may be left to write the state.
  {
    const MemberSession::Access machine = session_.machine();
    end.end = machine->end_status();
    end.others_have_state = machine->others_have_state();
    finished = machine->finished();
    if (finished) intact_ = machine->version();
    end.step = intact_ ? intact_->step : step_;
    // These errors say that the job has failed or is out of reach, and nothing against this state.
    if (absl::IsAborted(end.end) || absl::IsUnavailable(end.end) || absl::IsDataLoss(end.end) ||
        absl::IsDeadlineExceeded(end.end)) {
      turns = position_;
    }
    if (machine->last_holder()) turns = 0;
    if (end.end.ok() && !finished) end.end = LeftError(end.step);
  }
  if (!local_error_.ok()) end.end = local_error_;
  if (!checkpoints_) return end;
  if (finished) {
    // The job has a checkpoint of it, but perhaps not one that this host can read.
    MUSTER_RETURN_IF_ERROR(checkpoints_->Save(*intact_, position_).status());
  } else if (turns && intact_ && !IsFresh(*intact_)) {
    MUSTER_RETURN_IF_ERROR(checkpoints_->SaveAnywhere(*intact_, *turns, run_));
  }
  MUSTER_RETURN_IF_ERROR(checkpoints_->Flush().status());
  checkpoints_->Unlock();
  return end;
}

absl::Status LeaderRole::Resume() {
  if (!checkpoints_) return absl::OkStatus();
  const std::optional<Version> own = session_.machine()->version();
  MUSTER_ASSIGN_OR_RETURN(intact_, checkpoints_->LoadNewest(own, *total_steps_));
  step_ = intact_ ? intact_->step : 0;
  const bool stopped =
      StopRecord::Read(checkpoints_->folder().path()) == StopRecord{step_, *total_steps_};
  const MemberSession::Access machine = session_.machine();
  if (machine->ended()) return absl::OkStatus();
  machine->SetVersion(intact_);
  if (stopped) machine->Stop(MonotonicNow());
  return absl::OkStatus();
}

absl::Status LeaderRole::Load() {
  const Request request = session_.machine()->request();
  const std::optional<Version> own = intact_;
  if (checkpoints_) {
    // The checkpoint to go back to may be the one that this replica is still writing.
    MUSTER_RETURN_IF_ERROR(checkpoints_->Flush().status());
    MUSTER_ASSIGN_OR_RETURN(intact_,
                            request.kind == Request::Kind::kLoadFinal
                                ? checkpoints_->Load(own, request.version)
                                : checkpoints_->LoadNewest(own, total_steps_.value_or(kMaxSteps)));
  }
  const MemberSession::Access machine = session_.machine();
  if (intact_ != own) machine->SetVersion(intact_);
  machine->Loaded();
  return absl::OkStatus();
}

absl::Status LeaderRole::Save() {
  const Request request = session_.machine()->request();
  ReplicaCheckpoints::DiskResult result;
  if (checkpoints_) {
    MUSTER_ASSIGN_OR_RETURN(result, checkpoints_->Save(request.version, request.turn));
  }
  session_.machine()->Saved(result.error);
  return absl::OkStatus();
}

absl::Status LeaderRole::NoteWrite() {
  if (!checkpoints_ || !checkpoints_->writing()) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const ReplicaCheckpoints::DiskResult result, checkpoints_->Flush());
  if (!checkpoints_->plan().NoteResult(result.error.ok(), worker_.write_cost())) {
    LeaveQuorum({.kind = Fault::Kind::kFatal,
                 .reason = absl::StrFormat("%d checkpoints in a row could not be written: %s",
                                           CheckpointPlan::kMaxFailures, result.error.message())});
  }
  return absl::OkStatus();
}

// `muster run` says the same in its own log.
void LeaderRole::LogResumption(const Quorum& quorum) const {
  const QuorumHeader& header = quorum.header;
  const auto source = checkpoints_ ? checkpoints_->SourceOf(header.base) : std::nullopt;
  const auto first_holder = std::ranges::find(quorum.members, false, &Quorum::Member::heals);
  if (!source || supervised_ || first_holder - quorum.members.begin() != position_) return;
  const bool is_done = header.base.step >= header.stop_step.value_or(header.total_steps);
  LogWarning(is_done ? absl::StrFormat("there is nothing left to train: the checkpoint %s ends the "
                                       "run, at step %d. To train anew, give another folder",
                                       *source, header.base.step)
                     : absl::StrFormat("resuming from step %d of %d, in the checkpoint %s",
                                       header.base.step, header.total_steps, *source));
}

}  // namespace muster
