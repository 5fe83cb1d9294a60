// The part of LeaderRole that starts and ends, and deals with the followers.

#include "worker/replica/first_shard.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "net/rendezvous.h"
#include "net/this_host.h"

namespace muster {

absl::StatusOr<std::unique_ptr<Role>> LeaderRole::Start(Context context, const Venue& venue) {
  std::unique_ptr<LeaderRole> leader(new LeaderRole(std::move(context), venue));
  MemberSession& session = leader->session_;
  const absl::StatusOr<SocketAddress> coordinator = session.Connect();
  if (!coordinator.ok()) return venue.Explain(coordinator.status());
  if (!venue.hosted_here() && venue.LivesInARank()) {
    session.LimitOutages(leader->context_.options.coordinator_timeout, kHostedCoordinatorAdvice);
  }
  absl::Status status = leader->worker_.Listen(*coordinator);
  if (status.ok()) {
    session.machine()->set_address(leader->worker_.listener().address());
    status = leader->GatherFollowers(venue);
  }
  if (!status.ok()) return leader->Abandon(status);
  // What the program does before its loop is under the step timeout too, unless that is a stage.
  if (!leader->context_.stage.queued()) leader->SetWaiting(false);
  return leader;
}

LeaderRole::LeaderRole(Context context, const Venue& venue)
    : context_(std::move(context)),
      worker_(context_.worker),
      incarnation_{RandomId()},
      supervised_(venue.settings().launch != LaunchId{}),
      pulses_(worker_.shard().count - 1, Pulse{.in_program = true}),
      session_(venue.addresses(), venue.credential(),
               {.replica = ReplicaId{worker_.rank()},
                .incarnation = incarnation_,
                .launch = venue.settings().launch,
                .world_size = venue.placement().world_size,
                .ranks_per_replica = worker_.shard().count,
                .initial_step = context_.options.initial_step,
                .connect_timeout = venue.Left(context_.options.connect_timeout),
                .quorum_timeout = context_.options.quorum_timeout,
                .name = venue.settings().name,
                .host = OwnHostName(),
                .stage = context_.stage.number(),
                .has_folder = worker_.folder().has_value(),
                .compares = context_.options.hash_interval > 0,
                // So that news of a busy member comes before a wait for it runs out.
                .longest_heartbeat_interval =
                    std::max(context_.options.collective_timeout / 4, absl::Milliseconds(10))},
               [this](absl::Time time) { worker_.NoteMembersBusy(time); }) {
  if (!worker_.folder()) return;
  const Replica::Options& options = context_.options;
  const CheckpointPlan::Options plan = {
      .every = options.checkpoint_every,
      .interval = options.checkpoint_interval,
      .every_is_a_wish = context_.has_default_folder &&
                         options.checkpoint_every == Replica::Options().checkpoint_every};
  checkpoints_.emplace(
      *worker_.folder(),
      ReplicaCheckpoints::Options{worker_.rank(), context_.stage.number(), options.shutdown_timeout,
                                  plan},
      [this](const Order& order) { return DoOwnWork([&] { return Have(order); }); },
      context_.supervisor);
}

absl::Status LeaderRole::GatherFollowers(const Venue& venue) {
  std::vector<Crew::Mate> followers;
  if (worker_.shard().count > 1) {
    MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<Cancellation> ended, Cancellation::Create());
    session_.machine().CancelAtEnd(ended);
    Rendezvous rendezvous = CrewRendezvous(worker_.token(), worker_.rank(), incarnation_);
    rendezvous.timeout = venue.Left(context_.options.connect_timeout);
    rendezvous.cancellation = ended.get();
    rendezvous.all_or_nothing = true;
    for (int shard = 1; shard < worker_.shard().count; ++shard) {
      rendezvous.peers.push_back({.rank = worker_.rank() + shard, .address = "of this replica"});
    }
    MUSTER_ASSIGN_OR_RETURN(std::vector<UniqueFd> sockets,
                            ConnectPeers(worker_.listener(), rendezvous));
    for (UniqueFd& socket : sockets) {
      followers.push_back({rendezvous.peers[followers.size()].rank, std::move(socket)});
    }
  }

  Crew::Options options = {
      .rank = worker_.rank(),
      .silence_limit = session_.machine()->heartbeat_timeout(),
      .pulse = [this] { return OwnPulse(); },
      .on_pulse = [this](std::size_t follower, const Pulse& pulse) { OnPulse(follower, pulse); },
      .on_failure = [this](const absl::Status& error) { session_.Abandon(error); }};
  MUSTER_ASSIGN_OR_RETURN(crew_, Crew::Start(std::move(followers), std::move(options)));
  for (std::size_t follower = 0; follower < crew_->size(); ++follower) {
    MUSTER_ASSIGN_OR_RETURN(const Report first, crew_->Receive<Report>(follower));
    absl::StrAppend(&follower_addresses_, first.address, "\n");
  }
  return absl::OkStatus();
}

absl::StatusOr<Order> LeaderRole::Call(Report call) {
  MUSTER_RETURN_IF_ERROR(Collect(call));
  if (call.wants_checkpoint && checkpoints_) checkpoints_->plan().Request();
  SetWaiting(true);
  if (call.leave_after_step) session_.machine()->LeaveAfterStep();
  absl::StatusOr<Order> answer =
      call.kind == Report::Kind::kEndStep ? EndStep(call) : AdvanceToStep(call);
  if (answer.ok()) crew_->Send(*answer);
  SetWaiting(false);
  return answer;
}

absl::Status LeaderRole::Abandon(const absl::Status& error) {
  session_.Abandon(error);
  if (checkpoints_) checkpoints_->Unlock();
  absl::Status cause = session_.machine()->end_status();
  cause.Update(error);
  if (crew_) crew_->Quit(cause);
  return cause;
}

void LeaderRole::AnnounceStop() {
  const absl::Time now = MonotonicNow();
  const absl::Time deadline = now + absl::Seconds(1);
  session_.machine()->Stop(now);
  MemberSession::Access machine = session_.machine();
  while (machine->awaits_ack(now) && MonotonicNow() < deadline) machine.Wait(deadline);
}

void LeaderRole::SetWaiting(bool waiting) {
  const MemberSession::Access machine = session_.machine();
  waiting_ = waiting;
  NoteActivity(machine);
}

void LeaderRole::AddOwnWork(int depth) {
  const MemberSession::Access machine = session_.machine();
  own_work_ += depth;
  NoteActivity(machine);
}

// A write in the background must not hide that the program hangs.
void LeaderRole::NoteProgress() {
  const MemberSession::Access machine = session_.machine();
  if (own_work_ > 0) NoteActivity(machine);
}

void LeaderRole::Terminate() { session_.machine()->Terminate(MonotonicNow()); }

void LeaderRole::LeaveNow() {
  {
    const MemberSession::Access machine = session_.machine();
    leave_now_ = true;
  }
  crew_->Send(OwnPulse());
}

bool LeaderRole::leaves_now() {
  const MemberSession::Access machine = session_.machine();
  return leave_now_ || machine->hurried();
}

Pulse LeaderRole::OwnPulse() {
  return {.leave_now = leaves_now(), .members_idle_for = worker_.members_idle_for()};
}

void LeaderRole::OnPulse(std::size_t follower, const Pulse& pulse) {
  const MemberSession::Access machine = session_.machine();
  if (pulse.leave_after_step) machine->LeaveAfterStep();
  if (pulse.terminating) machine->Terminate(MonotonicNow());
  if (pulse.stops && !pulses_[follower].stops) machine->Stop(MonotonicNow());
  leave_now_ |= pulse.leave_now;
  if (std::exchange(pulses_[follower], pulse).calls != pulse.calls) NoteActivity(machine);
}

// While one rank waits for another replica, its siblings may well be waiting for it in turn.
void LeaderRole::NoteActivity(const MemberSession::Access& machine) {
  const bool own_work = own_work_ > 0 || std::ranges::any_of(pulses_, &Pulse::own_work);
  machine->set_in_program(
      MonotonicNow(), own_work || (!waiting_ && std::ranges::all_of(pulses_, &Pulse::in_program)));
}

absl::Status LeaderRole::Collect(Report& all) {
  for (std::size_t follower = 0; follower < crew_->size(); ++follower) {
    MUSTER_ASSIGN_OR_RETURN(const Report one, crew_->Receive<Report>(follower));
    MUSTER_RETURN_IF_ERROR(Merge(all, one, crew_->rank_of(follower)));
  }
  return absl::OkStatus();
}

// Has every rank carry out the order.
absl::StatusOr<Report> LeaderRole::Have(const Order& order) {
  crew_->Send(order);
  MUSTER_ASSIGN_OR_RETURN(Report all, worker_.Carry(order));
  MUSTER_RETURN_IF_ERROR(Collect(all));
  return all;
}

}  // namespace muster
