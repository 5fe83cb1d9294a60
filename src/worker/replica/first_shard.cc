#include "worker/replica/first_shard.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/this_host.h"
#include "state/checkpoint/stop_record.h"
#include "worker/replica/stack_dump.h"

namespace muster {
namespace {

// Nothing wakes a wait for a signal.
constexpr absl::Duration kLeavePoll = absl::Milliseconds(100);
// A leaver that is not let go by then may be losing its coordinator too, so it saves the state.
constexpr absl::Duration kPromptRelease = absl::Seconds(2);

}  // namespace

FirstShardRole::FirstShardRole(Context context, const Bootstrap& bootstrap)
    : ShardRole(std::move(context)),
      incarnation_{RandomId()},
      supervised_(bootstrap.settings().launch != LaunchId{}),
      heartbeats_(executor_.shard().count - 1, shard::Heartbeat{.in_program = true}),
      session_(
          bootstrap.addresses(), bootstrap.credential(),
          {.replica = ReplicaId{executor_.rank()},
           .incarnation = incarnation_,
           .launch = bootstrap.settings().launch,
           .world_size = bootstrap.placement().world_size,
           .ranks_per_replica = executor_.shard().count,
           .initial_step = context_.options.initial_step,
           .connect_timeout = bootstrap.Left(context_.options.connect_timeout),
           .quorum_timeout = context_.options.quorum_timeout,
           .name = bootstrap.settings().name,
           .host = OwnHostName(),
           .stage = context_.stage.number(),
           .has_folder = executor_.folder().has_value(),
           .compares = context_.options.hash_interval > 0,
           // So that news of a busy member comes before a wait for it runs out.
           .longest_heartbeat_interval =
               std::max(context_.options.collective_timeout / 4, absl::Milliseconds(10))},
          [this](absl::Time time) { executor_.NoteMembersBusy(time); },
          [this] { ReportStacks(); }) {
  waiting_ = true;
  if (!executor_.folder()) return;
  const Replica::Options& options = context_.options;
  const CheckpointPlan::Options plan = {
      .every = options.checkpoint_every,
      .interval = options.checkpoint_interval,
      .every_is_default = context_.has_default_folder &&
                          options.checkpoint_every == Replica::Options().checkpoint_every};
  checkpoints_.emplace(
      *executor_.folder(),
      ReplicaCheckpoints::Options{executor_.rank(), context_.stage.number(),
                                  options.shutdown_timeout, plan, context_.has_default_folder},
      [this](const shard::UseDisk& command) {
        return DoOwnWork([&] { return shards_.Run(command); });
      },
      context_.supervisor);
}

absl::Status FirstShardRole::Start(const Bootstrap& bootstrap) {
  const absl::StatusOr<SocketAddress> coordinator = session_.Connect();
  if (!coordinator.ok()) return bootstrap.Explain(coordinator.status());
  if (!bootstrap.hosted_here() && bootstrap.LivesInARank()) {
    session_.LimitOutages(context_.options.coordinator_timeout, kHostedCoordinatorAdvice);
  }
  absl::Status status = executor_.Listen(*coordinator);
  if (status.ok()) {
    addresses_ = {executor_.listener().address()};
    session_.machine()->set_address(addresses_[0]);
    status = GatherOtherShards(bootstrap);
  }
  if (!status.ok()) return Abandon(status);
  // What the program does before its loop is under the step timeout too, unless that is a stage.
  if (!context_.stage.queued()) SetWaiting(false);
  return absl::OkStatus();
}

absl::Status FirstShardRole::GatherOtherShards(const Bootstrap& bootstrap) {
  std::vector<ShardControl::Peer> others;
  if (executor_.shard().count > 1) {
    MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<Cancellation> ended, Cancellation::Create());
    session_.machine().CancelAtEnd(ended);
    Rendezvous rendezvous = ShardRendezvous(executor_.token(), executor_.rank(), incarnation_);
    rendezvous.timeout = bootstrap.Left(context_.options.connect_timeout);
    rendezvous.cancellation = ended.get();
    rendezvous.all_or_nothing = true;
    for (int shard = 1; shard < executor_.shard().count; ++shard) {
      rendezvous.peers.push_back({.rank = executor_.rank() + shard, .address = "of this replica"});
    }
    MUSTER_ASSIGN_OR_RETURN(std::vector<Connection> met,
                            ConnectPeers(executor_.listener(), rendezvous));
    for (Connection& connection : met) {
      others.push_back({rendezvous.peers[others.size()].rank, std::move(connection)});
    }
  }

  ShardControl::Options options = {
      .rank = executor_.rank(),
      .silence_limit = session_.machine()->heartbeat_timeout(),
      .heartbeat = [this] { return OwnHeartbeat(); },
      .on_heartbeat = [this](std::size_t other,
                             const shard::Heartbeat& heartbeat) { OnHeartbeat(other, heartbeat); },
      .on_failure = [this](const absl::Status& error) { session_.Abandon(error); }};
  MUSTER_ASSIGN_OR_RETURN(control_, ShardControl::Start(std::move(others), std::move(options)));
  for (std::size_t other = 0; other < control_->size(); ++other) {
    MUSTER_ASSIGN_OR_RETURN(const shard::Hello hello, control_->Receive<shard::Hello>(other));
    addresses_.push_back(hello.address);
  }
  has_shards_ = true;
  return absl::OkStatus();
}

absl::StatusOr<shard::Answer> FirstShardRole::Call(shard::Call call) {
  for (std::size_t other = 0; other < control_->size(); ++other) {
    MUSTER_ASSIGN_OR_RETURN(const shard::Call one, control_->Receive<shard::Call>(other));
    MUSTER_RETURN_IF_ERROR(call.Add(one, control_->rank_of(other)));
  }
  if (call.irreversible) MarkIrreversible();
  if (call.wants_checkpoint && checkpoints_) checkpoints_->plan().Request();
  SetWaiting(true);
  if (call.leave_after_step) session_.machine()->LeaveAfterStep();
  const auto* end = std::get_if<shard::EndStep>(&call.kind);
  absl::StatusOr<shard::Answer> answer = end != nullptr ? EndStep(call, *end) : AdvanceToStep(call);
  if (answer.ok()) control_->Send(*answer);
  SetWaiting(false);
  return answer;
}

absl::Status FirstShardRole::Abandon(const absl::Status& error) {
  session_.Abandon(error);
  if (checkpoints_) checkpoints_->Unlock();
  absl::Status cause = session_.machine()->end_status();
  cause.Update(error);
  if (control_) control_->Quit(cause);
  return cause;
}

void FirstShardRole::AnnounceStop() {
  const absl::Time now = MonotonicNow();
  const absl::Time deadline = now + absl::Seconds(1);
  session_.machine()->Stop(now);
  MemberSession::Access machine = session_.machine();
  while (machine->awaits_ack(now) && MonotonicNow() < deadline) machine.Wait(deadline);
}

void FirstShardRole::MarkIrreversible() {
  session_.machine()->MarkIrreversible();
  applied_version_.reset();
}

void FirstShardRole::NoteLeaveWanted() {
  const MemberSession::Access machine = session_.machine();
  if (machine->may_follow()) machine->LeaveAfterStep();
}

void FirstShardRole::ReportStacks() {
  StackReport own = {.text = CaptureStack()};
  session_.machine()->ReportStack(std::move(own));
  if (!has_shards_) return;
  shard::Heartbeat request = OwnHeartbeat();
  request.wants_stack = true;
  control_->Send(request);
}

void FirstShardRole::LeaveNow() {
  leave_now_ = true;
  control_->Send(OwnHeartbeat());
}

shard::Heartbeat FirstShardRole::OwnHeartbeat() {
  return {.leave_now = leaves_now(), .members_idle_for = executor_.members_idle_for()};
}

void FirstShardRole::OnHeartbeat(std::size_t other, const shard::Heartbeat& heartbeat) {
  const MemberSession::Access machine = session_.machine();
  if (heartbeat.leave_after_step) machine->LeaveAfterStep();
  if (heartbeat.terminating) machine->Terminate(MonotonicNow());
  if (heartbeat.stops && !heartbeats_[other].stops) machine->Stop(MonotonicNow());
  if (heartbeat.leave_now) leave_now_ = true;
  if (!heartbeat.stack.empty())
    machine->ReportStack({static_cast<int>(other) + 1, heartbeat.stack});
  if (std::exchange(heartbeats_[other], heartbeat).calls != heartbeat.calls) NoteActivity(machine);
}

// While one rank waits for another replica, its siblings may well be waiting for it in turn.
void FirstShardRole::NoteActivity(const MemberSession::Access& machine) {
  const bool own_work =
      own_work_ > 0 || std::ranges::any_of(heartbeats_, &shard::Heartbeat::own_work);
  machine->set_in_program(
      MonotonicNow(),
      own_work || (!waiting_ && std::ranges::all_of(heartbeats_, &shard::Heartbeat::in_program)));
}

absl::StatusOr<shard::Answer> FirstShardRole::AdvanceToStep(const shard::Call& call) {
  const auto* next = std::get_if<shard::Next>(&call.kind);
  if (next != nullptr && !std::exchange(total_steps_, next->total_steps))
    MUSTER_RETURN_IF_ERROR(Begin());
  resumes_ = next != nullptr && next->resumes;
  if (call.stop) session_.machine()->Stop(MonotonicNow());
  if (next == nullptr) {
    if (follower_) MUSTER_RETURN_IF_ERROR(follower_->Stop());
    const Departure departure = std::get<shard::Leave>(call.kind).departure;
    if (departure == Departure::kAsked && leaves_now())
      MUSTER_RETURN_IF_ERROR(WriteShareOnLeaving());
    session_.machine()->RequestLeave(departure);
  }
  if (call.fault) LeaveQuorum(*call.fault);
  if (!call.writing) MUSTER_RETURN_IF_ERROR(NoteWrite());
  while (true) {
    MUSTER_RETURN_IF_ERROR(Review());
    MUSTER_ASSIGN_OR_RETURN(const std::optional<shard::BeginStep> followed, Follow());
    if (followed) return *followed;
    MUSTER_ASSIGN_OR_RETURN(const Directive directive, AwaitDirective());
    // Anything but the same step from the same state must wait until the program has left that one.
    if (resumes_ && directive != Directive::kEnter &&
        (directive != Directive::kStep || skip_agreed_))
      return shard::BeginStep{.role = shard::Role::kDeclined};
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
        follower_.reset();
        MUSTER_RETURN_IF_ERROR(Load());
        break;
      case Directive::kStep: {
        follower_.reset();
        // Only the program can bring a half-done state to the end of its step.
        if (!std::exchange(skip_agreed_, false) || session_.machine()->mid_step())
          return BeginStep();
        MUSTER_ASSIGN_OR_RETURN(const Outcome outcome,
                                Vote(/*skip=*/true, stop_with_skip_, call.writing));
        if (outcome == Outcome::kRedo) break;
        control_->Send(shard::Skipped{step_});
        executor_.NoteSkipped(step_);
        break;
      }
      case Directive::kWait:
      case Directive::kEnd:
        return End();
    }
  }
}

shard::BeginStep FirstShardRole::BeginStep() {
  const QuorumLinks& links = executor_.links();
  shard::BeginStep begin = {.step = step_,
                            .watches_gradients = initial_hash_.has_value(),
                            .members = links.size(),
                            .position = links.position(),
                            .shares = balancer_.shares().Without(late_),
                            .quorum = links.generation(),
                            .resumed = std::exchange(resumed_, false)};
  // Whatever the programs exchange at the start of a quorum would wait for a late member.
  begin.starts_quorum = (late_.empty() || begin.resumed) && std::exchange(starts_quorum_, false);
  const MemberSession::Access machine = session_.machine();
  // In an attempt that goes on, the program's memory may not be that of the last commit.
  if (!resumes_) begin.feeds = machine->TakeFeeds();
  machine->NoteCost(balancer_.own_cost());
  if (const auto newest = checkpoints_ ? checkpoints_->newest() : std::nullopt)
    machine->NoteCheckpoint(newest->step, newest->written);
  return begin;
}

absl::StatusOr<MemberMachine::Directive> FirstShardRole::AwaitDirective() {
  Directive directive = Directive::kWait;
  MUSTER_RETURN_IF_ERROR(Await([&](MemberSession::Access& machine) {
    if (resumes_ && machine->must_heal()) return true;
    directive = machine->Advance(MonotonicNow(), total_steps_.value_or(kMaxSteps));
    if (directive == Directive::kStep) {
      step_ = machine->version()->step;
    } else {
      machine.Guard(nullptr);
      // Or another replica's ranks would wait on their links for a step that never comes.
      if (executor_.linked()) control_->Send(shard::Unlink{});
      executor_.Unlink();
    }
    return directive != Directive::kWait;
  }));
  return directive;
}

// Every wait for the coordinator, during which the program's memory must hold `applied_version_`.
absl::Status FirstShardRole::Await(absl::FunctionRef<bool(MemberSession::Access&)> done) {
  std::optional<absl::Time> save_at;
  while (true) {
    Departure departure = Departure::kAsked;
    {
      MemberSession::Access machine = session_.machine();
      const bool is_done = done(machine);
      if (!machine->ended()) {
        const bool is_sound = !machine->suspect() && !machine->mid_step();
        applied_version_ = is_sound ? machine->version() : std::nullopt;
      }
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
    if (checkpoints_ && applied_version_ && !IsFresh(*applied_version_)) {
      MUSTER_RETURN_IF_ERROR(checkpoints_->Save(*applied_version_, position_).status());
    }
    if (departure == Departure::kError) session_.Abandon(absl::CancelledError("it has failed"));
  }
}

absl::StatusOr<shard::Answer> FirstShardRole::End() {
  shard::End end;
  bool finished = false;
  std::optional<int> turns;  // Set if no replica may be left to write the state.
  {
    const MemberSession::Access machine = session_.machine();
    end.status = machine->end_status();
    end.others_have_state = machine->others_have_state();
    finished = machine->finished();
    if (finished) applied_version_ = machine->version();
    end.step = applied_version_ ? applied_version_->step : step_;
    // These errors say that the job has failed or is out of reach, and nothing against this state.
    if (absl::IsAborted(end.status) || absl::IsUnavailable(end.status) ||
        absl::IsDataLoss(end.status) || absl::IsDeadlineExceeded(end.status)) {
      turns = position_;
    }
    if (machine->last_holder()) turns = 0;
    if (end.status.ok() && !finished) end.status = shard::LeftError(end.step);
  }
  if (!local_error_.ok()) end.status = local_error_;
  if (!checkpoints_) return end;
  if (finished) {
    // The job has a checkpoint of it, but perhaps not one that this host can read.
    MUSTER_RETURN_IF_ERROR(checkpoints_->Save(*applied_version_, position_).status());
    if (context_.options.hash_interval > 0 && !IsFresh(*applied_version_))
      MUSTER_RETURN_IF_ERROR(checkpoints_->ReplaceIfOther(*applied_version_));
  } else if (turns && applied_version_ && !IsFresh(*applied_version_)) {
    MUSTER_RETURN_IF_ERROR(checkpoints_->SaveAnywhere(*applied_version_, *turns, run_));
  }
  MUSTER_RETURN_IF_ERROR(checkpoints_->Flush().status());
  checkpoints_->Unlock();
  return end;
}

absl::Status FirstShardRole::Resume() {
  if (!checkpoints_) return absl::OkStatus();
  const std::optional<Version> own = session_.machine()->version();
  MUSTER_ASSIGN_OR_RETURN(applied_version_, checkpoints_->LoadNewest(own, *total_steps_));
  step_ = applied_version_ ? applied_version_->step : 0;
  const bool stopped =
      StopRecord::Read(checkpoints_->folder().path()) == StopRecord{step_, *total_steps_};
  const MemberSession::Access machine = session_.machine();
  if (machine->ended()) return absl::OkStatus();
  machine->SetVersion(applied_version_);
  if (stopped) machine->Stop(MonotonicNow());
  return absl::OkStatus();
}

absl::Status FirstShardRole::Load() {
  const Request request = session_.machine()->request();
  const std::optional<Version> own = applied_version_;
  if (checkpoints_) {
    // The checkpoint to go back to may be the one that this replica is still writing.
    MUSTER_RETURN_IF_ERROR(checkpoints_->Flush().status());
    MUSTER_ASSIGN_OR_RETURN(applied_version_,
                            request.kind == Request::Kind::kLoadFinal
                                ? checkpoints_->Load(own, request.version)
                                : checkpoints_->LoadNewest(own, total_steps_.value_or(kMaxSteps)));
  }
  const MemberSession::Access machine = session_.machine();
  if (applied_version_ != own) machine->SetVersion(applied_version_);
  machine->Loaded();
  return absl::OkStatus();
}

absl::Status FirstShardRole::Save() {
  const Request request = session_.machine()->request();
  shard::DiskResult result;
  if (checkpoints_) {
    MUSTER_ASSIGN_OR_RETURN(result, checkpoints_->Save(request.version, request.turn));
  }
  session_.machine()->Saved(result.error);
  return absl::OkStatus();
}

absl::Status FirstShardRole::NoteWrite() {
  if (!checkpoints_ || !checkpoints_->writing()) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const shard::DiskResult result, checkpoints_->Flush());
  if (!checkpoints_->plan().NoteResult(result.error.ok(), executor_.write_cost())) {
    LeaveQuorum({.kind = Fault::Kind::kFatal,
                 .reason = absl::StrFormat("%d checkpoints in a row could not be written: %s",
                                           CheckpointPlan::kMaxFailures, result.error.message())});
  }
  return absl::OkStatus();
}

// `muster run` says the same in its own log.
void FirstShardRole::LogResumption(const Quorum& quorum) const {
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

// Takes the result of a call on the links.
absl::Status FirstShardRole::LeaveOnError(const absl::Status& result) {
  MUSTER_ASSIGN_OR_RETURN(std::optional<Fault> fault, executor_.CheckLinks(result));
  if (fault) LeaveQuorum(*std::move(fault));
  return absl::OkStatus();
}

void FirstShardRole::LeaveQuorum(Fault fault) {
  executor_.CloseLinks(fault);
  const MemberSession::Access machine = session_.machine();
  if (fault.kind == Fault::Kind::kLocal) {
    // A restart may cure it. To stay would only end quorum after quorum for the others.
    local_error_.Update(absl::AbortedError(fault.reason));
    machine->RequestLeave(Departure::kError);
  }
  machine->Fail(MonotonicNow(), std::move(fault));
}

absl::StatusOr<std::unique_ptr<ShardRole>> StartFirstShard(ShardRole::Context context,
                                                           const Bootstrap& bootstrap) {
  auto role = std::make_unique<FirstShardRole>(std::move(context), bootstrap);
  MUSTER_RETURN_IF_ERROR(role->Start(bootstrap));
  return role;
}

}  // namespace muster
