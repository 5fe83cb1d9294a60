// The part of LeaderRole that starts and ends, and deals with the followers.

#include "job/leader.h"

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
  return leader;
}

LeaderRole::LeaderRole(Context context, const Venue& venue)
    : context_(std::move(context)),
      worker_(context_.worker),
      incarnation_{RandomId()},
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
                .host = OwnHostName()}) {
  if (worker_.folder()) {
    plan_.emplace(*worker_.folder(), context_.options.checkpoint_every, worker_.rank());
  }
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
  absl::Status cause = session_.machine()->end_status();
  cause.Update(error);
  if (crew_) crew_->Quit(cause);
  return cause;
}

void LeaderRole::SetWaiting(bool waiting) {
  const MemberSession::Access machine = session_.machine();
  waiting_ = waiting;
  NoteProgress(machine);
}

void LeaderRole::OnPulse(std::size_t follower, const Pulse& pulse) {
  const MemberSession::Access machine = session_.machine();
  if (pulse.leave_after_step) machine->LeaveAfterStep();
  if (std::exchange(pulses_[follower], pulse).calls != pulse.calls) NoteProgress(machine);
}

// While one rank waits for another replica, its siblings may well be waiting for it in turn.
void LeaderRole::NoteProgress(const MemberSession::Access& machine) {
  machine->set_in_program(MonotonicNow(),
                          !waiting_ && std::ranges::all_of(pulses_, &Pulse::in_program));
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
