#include <algorithm>
#include <bit>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/this_host.h"
#include "rpc/client/member_session.h"
#include "state/checkpoint/stop_record.h"
#include "worker/replica/member_list.h"
#include "worker/replica/replica_checkpoints.h"
#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"

namespace muster {
namespace {

// Nothing wakes a wait for a signal.
constexpr absl::Duration kLeavePoll = absl::Milliseconds(100);
// A leaver that is not let go by then may be losing its coordinator too, so it saves the state.
constexpr absl::Duration kPromptRelease = absl::Seconds(2);
// So many members lock the folder, so that a large job does not fill it with their files.
constexpr int kLockHolders = 8;
// So many gradients that leave the state as it began are no accident.
constexpr std::int64_t kCommitsToChange = 200;

bool IsFresh(const Version& version) { return version.quorum == QuorumId{}; }

// The first rank of a replica, or its only one. It is the member that the coordinator knows, and
// carries out the MemberMachine's directives with the replica's other ranks.
class FirstShardRole final : public ShardRole {
 public:
  FirstShardRole(Context context, const Bootstrap& bootstrap);
  absl::Status Start(const Bootstrap& bootstrap);

  absl::StatusOr<shard::Answer> Call(shard::Call call) override;
  absl::Status Abandon(const absl::Status& error) override;
  void AnnounceStop() override;
  void MarkIrreversible() override;
  void Terminate() override { session_.machine()->Terminate(MonotonicNow()); }
  void LeaveNow() override;
  bool leaves_now() override { return leave_now_ || session_.machine()->must_leave_now(); }

 private:
  using Directive = MemberMachine::Directive;
  using Outcome = MemberMachine::Outcome;

  // The replica's other ranks.
  absl::Status GatherOtherShards(const Bootstrap& bootstrap);
  void OnHeartbeat(std::size_t other, const shard::Heartbeat& heartbeat);
  shard::Heartbeat OwnHeartbeat();
  void NoteActivity() override { NoteActivity(session_.machine()); }
  void NoteActivity(const MemberSession::Access& machine);

  // Adds the other ranks' reports to this one's.
  template <typename Report>
  absl::StatusOr<Report> Collect(absl::StatusOr<Report> all) {
    for (std::size_t other = 0; all.ok() && other < control_->size(); ++other) {
      MUSTER_ASSIGN_OR_RETURN(const Report one, control_->Receive<Report>(other));
      all->Add(one);
    }
    return all;
  }

  auto RunOnAllShards(const auto& command) {
    control_->Send(command);
    return Collect(executor_.Execute(command));
  }

  // Between steps.
  absl::StatusOr<shard::Answer> AdvanceToStep(const shard::Call& call);
  absl::StatusOr<Directive> AwaitDirective();
  absl::Status Await(absl::FunctionRef<bool(MemberSession::Access&)> done);
  absl::Status Enter();
  absl::Status LockFolder(const Quorum& quorum);
  absl::Status Link(shard::Enter& enter, std::shared_ptr<Cancellation> cancellation);
  absl::Status Transfer(const Quorum& quorum);
  absl::StatusOr<shard::Answer> End();

  // Checkpoints.
  absl::Status Resume();
  absl::Status Load();
  absl::Status Save();
  absl::Status NoteWrite();
  void LogResumption(const Quorum& quorum) const;

  // At the end of a step.
  absl::StatusOr<shard::Answer> EndStep(const shard::Call& call, const shard::EndStep& end);
  absl::StatusOr<Outcome> Vote(bool skip, bool stop, bool writing);
  bool IsComparisonDue(bool stop) const;
  absl::Status Review();
  absl::StatusOr<std::optional<CheckpointPlan::Proposal>> Compare(
      bool hashes, CheckpointPlan::Proposal proposal);
  absl::StatusOr<std::uint64_t> HashState();
  absl::Status LeaveOnError(const absl::Status& result);
  void LeaveQuorum(Fault fault);

  const Incarnation incarnation_;
  const bool supervised_;
  std::optional<ReplicaCheckpoints> checkpoints_;
  std::string other_addresses_;  // Each ends in a newline.

  std::optional<std::int64_t> total_steps_;
  std::int64_t step_ = 0;
  std::uint64_t round_ = 0;
  int position_ = 0;  // In the last quorum that it entered.
  // What the program's memory holds, even once the machine has ended and forgotten that.
  std::optional<Version> applied_version_;
  std::uint64_t run_ = 0;
  absl::Status local_error_;  // For which it is leaving.

  std::optional<QuorumLinks::Ballot> review_;  // What the last vote asks for after the update.
  std::int64_t compared_since_ = 0;            // The step of the start, or of the last difference.
  std::optional<std::uint64_t> initial_hash_;  // Until the state is seen to have changed.
  std::int64_t gradient_commits_ = 0;
  // A member may skip without making the step's collectives, which puts it out of step with the
  // others. It then brings the wish to the next quorum, where all skip before any computes.
  std::optional<std::int64_t> skip_wanted_;
  bool stop_with_skip_ = false;
  bool skip_agreed_ = false;

  std::vector<shard::Heartbeat> heartbeats_;  // The session's lock guards them.
  MemberSession session_;
  std::unique_ptr<ShardControl> control_;  // Its thread uses the session.
};

FirstShardRole::FirstShardRole(Context context, const Bootstrap& bootstrap)
    : ShardRole(std::move(context)),
      incarnation_{RandomId()},
      supervised_(bootstrap.settings().launch != LaunchId{}),
      heartbeats_(executor_.shard().count - 1, shard::Heartbeat{.in_program = true}),
      session_(bootstrap.addresses(), bootstrap.credential(),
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
               [this](absl::Time time) { executor_.NoteMembersBusy(time); }) {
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
                                  options.shutdown_timeout, plan},
      [this](const shard::UseDisk& command) {
        return DoOwnWork([&] { return RunOnAllShards(command); });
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
    session_.machine()->set_address(executor_.listener().address());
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
    absl::StrAppend(&other_addresses_, hello.address, "\n");
  }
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
    MUSTER_RETURN_IF_ERROR(Resume());
  if (call.stop) session_.machine()->Stop(MonotonicNow());
  if (next == nullptr)
    session_.machine()->RequestLeave(std::get<shard::Leave>(call.kind).departure);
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
        // Only the program can bring a half-done state to the end of its step.
        if (!std::exchange(skip_agreed_, false) || session_.machine()->mid_step())
          return shard::BeginStep{step_, initial_hash_.has_value()};
        MUSTER_RETURN_IF_ERROR(Vote(/*skip=*/true, stop_with_skip_, call.writing).status());
        break;
      case Directive::kWait:
      case Directive::kEnd:
        return End();
    }
  }
}

absl::StatusOr<MemberMachine::Directive> FirstShardRole::AwaitDirective() {
  Directive directive = Directive::kWait;
  MUSTER_RETURN_IF_ERROR(Await([&](MemberSession::Access& machine) {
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

absl::Status FirstShardRole::Enter() {
  absl::StatusOr<std::shared_ptr<Cancellation>> cancellation = Cancellation::Create();
  shard::Enter enter = {.round = ++round_};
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
                                           : LeaveOnError(cancellation.status()));
  if (executor_.linked()) MUSTER_RETURN_IF_ERROR(Transfer(*enter.quorum));
  if (!executor_.linked()) return absl::OkStatus();
  const Version& base = enter.quorum->header.base;
  if (IsFresh(base)) {
    compared_since_ = base.step;
    LogResumption(*enter.quorum);
  }
  if (base.step == 0 && context_.options.hash_interval > 0 && !session_.machine()->mid_step()) {
    MUSTER_ASSIGN_OR_RETURN(initial_hash_, HashState());
    gradient_commits_ = 0;
  }
  if (checkpoints_ && position_ == 0) checkpoints_->CheckOthersWrite();
  session_.machine()->Entered();
  return absl::OkStatus();
}

absl::Status FirstShardRole::LockFolder(const Quorum& quorum) {
  if (!checkpoints_ || position_ >= kLockHolders) return absl::OkStatus();
  absl::Status error = checkpoints_->Lock(quorum.header.run);
  if (error.ok() || absl::IsAlreadyExists(error) || IsInterrupted(error)) return error;
  // A folder that is out of reach for a while costs a checkpoint at most.
  LogDebug(error.message());
  return absl::OkStatus();
}

absl::Status FirstShardRole::Link(shard::Enter& enter, std::shared_ptr<Cancellation> cancellation) {
  if (enter.quorum->relayed) {
    const RelayOptions relay = {enter.quorum, session_.machine()->relay_parent(),
                                ReplicaId{executor_.rank()}, cancellation.get()};
    const auto listed = RelayMemberList(executor_.listener(), executor_.link_options(), relay);
    if (!listed.ok()) return LeaveOnError(listed.status());
    enter.quorum = *listed;
  }
  control_->Watch(enter.round, cancellation);
  MUSTER_ASSIGN_OR_RETURN(shard::Linked linked, executor_.Link(enter, std::move(cancellation)));
  if (!linked.fault && control_->size() > 0) {
    auto addresses = executor_.links().ExchangeLines(other_addresses_, control_->size());
    if (!addresses.ok()) return LeaveOnError(addresses.status());
    enter.addresses = *std::move(addresses);
    control_->Send(enter);
    MUSTER_ASSIGN_OR_RETURN(linked, Collect<shard::Linked>(linked));
  }
  if (linked.fault) LeaveQuorum(*std::move(linked.fault));
  return absl::OkStatus();
}

absl::Status FirstShardRole::Transfer(const Quorum& quorum) {
  const Version& base = quorum.header.base;
  const bool heals = executor_.links().heals();
  step_ = base.step;
  shard::Transferred report;
  if (executor_.links().anyone_heals()) {
    // Stripes from sources that differ would make a state that none of them has.
    MUSTER_ASSIGN_OR_RETURN(const auto agreed,
                            Compare(!heals && executor_.links().holders() > 1, {}));
    if (!agreed) return absl::OkStatus();

    const absl::Time start = MonotonicNow();
    std::vector<ReplicaId> sources = executor_.links().Partners();
    if (heals) {
      applied_version_.reset();
      session_.machine()->BeginHeal();
    }
    MUSTER_ASSIGN_OR_RETURN(report, RunOnAllShards(shard::Transfer{}));
    if (report.fault) {
      if (heals && !report.overwritten) session_.machine()->CancelHeal();
      LeaveQuorum(*std::move(report.fault));
      return absl::OkStatus();
    }
    if (heals) {
      HealReport healed = {report.bytes, std::move(sources), MonotonicNow() - start,
                           report.skipped_bytes};
      LogDebug(absl::StrFormat("rank %d: healed %s in %s", executor_.rank(),
                               HumanBytes(healed.bytes), HumanDuration(healed.duration)));
      applied_version_ = base;
      session_.machine()->Healed(MonotonicNow(), std::move(healed));
    }
  }
  const absl::StatusOr<bool> skip =
      executor_.links().AwaitAll(report.bytes, skip_wanted_ == base.step);
  skip_agreed_ = skip.value_or(false);
  stop_with_skip_ &= skip_wanted_ == base.step;
  return LeaveOnError(skip.status());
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

absl::StatusOr<shard::Answer> FirstShardRole::EndStep(const shard::Call& call,
                                                      const shard::EndStep& end) {
  Outcome outcome = Outcome::kRedo;
  if (call.fault) {
    LeaveQuorum(*call.fault);
  } else {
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
                .writing = writing});
    if (tally.ok()) {
      review_ = *tally;
      // A slow disk makes checkpoints rarer, and the last one is for the coordinator to ask for.
      review_->save &= !tally->writing && !tally->vote.stop && step_ + 1 != total_steps_;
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
  if (!review || !(review->compare || review->save) || !executor_.linked()) return absl::OkStatus();
  const Version version = *applied_version_;
  step_ = version.step;
  const bool saves = review->save && checkpoints_;
  const CheckpointPlan::Proposal own =
      saves ? checkpoints_->plan().ProposalFor(step_, position_, MonotonicNow())
            : CheckpointPlan::Proposal{};
  MUSTER_ASSIGN_OR_RETURN(const std::optional<CheckpointPlan::Proposal> all,
                          Compare(executor_.links().size() > 1 || initial_hash_, own));
  if (!all) return absl::OkStatus();
  if (initial_hash_ && gradient_commits_ >= kCommitsToChange) {
    LeaveQuorum(
        {.kind = Fault::Kind::kUnsound,
         .reason = absl::StrFormat(
             "the state (%s) is still as it began, after %d commits that reduced gradients, so it "
             "is not what the program trains. Change the arrays in place, as `w -= g` does and "
             "`w = w - g` does not, and remove any checkpoints of this run",
             executor_.BufferNames(), gradient_commits_)});
  } else if (saves) {
    const auto turn = checkpoints_->plan().Decide(step_, own, *all, MonotonicNow());
    if (turn == CheckpointPlan::Turn::kOwn) return checkpoints_->Write(version);
    if (turn == CheckpointPlan::Turn::kOther) checkpoints_->NoteOthersWrite(version);
  }
  return absl::OkStatus();
}

// Gives the members' proposals if their states agree. Otherwise this one has left the quorum.
absl::StatusOr<std::optional<CheckpointPlan::Proposal>> FirstShardRole::Compare(
    bool hashes, CheckpointPlan::Proposal proposal) {
  QuorumLinks::Comparison own = {.proposal = proposal};
  if (hashes && context_.options.hash_interval > 0) {
    MUSTER_ASSIGN_OR_RETURN(own.hash, HashState());
  }
  const absl::StatusOr<QuorumLinks::Comparison> all = executor_.links().Compare(step_, own);
  MUSTER_RETURN_IF_ERROR(LeaveOnError(all.status()));
  if (!all.ok()) return std::nullopt;
  if (!all->differ) return all->proposal;

  compared_since_ = step_;
  if (own.hash) applied_version_.reset();
  MUSTER_ASSIGN_OR_RETURN(const auto difference, RunOnAllShards(shard::FindDifference{}));
  executor_.Unlink();
  session_.machine()->FoundDifference(difference.buffers);
  LeaveQuorum({});
  return std::nullopt;
}

absl::StatusOr<std::uint64_t> FirstShardRole::HashState() {
  MUSTER_ASSIGN_OR_RETURN(const shard::Hashed all, RunOnAllShards(shard::Hash{}));
  session_.machine()->Hashed(all.hash);
  if (initial_hash_ != all.hash) initial_hash_.reset();
  return all.hash;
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

}  // namespace

absl::StatusOr<std::unique_ptr<ShardRole>> StartFirstShard(ShardRole::Context context,
                                                           const Bootstrap& bootstrap) {
  auto role = std::make_unique<FirstShardRole>(std::move(context), bootstrap);
  MUSTER_RETURN_IF_ERROR(role->Start(bootstrap));
  return role;
}

}  // namespace muster
