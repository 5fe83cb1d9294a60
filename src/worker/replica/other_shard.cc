#include "worker/replica/other_shard.h"

#include <poll.h>

#include <array>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/rendezvous.h"
#include "rpc/client/first_shard_lookup.h"

namespace muster {
namespace {

// The leader says nothing until its last follower has called.
absl::Status AwaitFirstWord(int socket, const Cancellation& cancellation, absl::Time deadline) {
  std::array<pollfd, 2> entries = {{{socket, POLLIN, 0}, {cancellation.fd(), POLLIN, 0}}};
  while (poll(entries.data(), entries.size(), PollTimeout(WakeBy(deadline))) <= 0) {
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (MonotonicNow() >= deadline) {
      return absl::DeadlineExceededError("it is still waiting for another rank of the replica");
    }
  }
  return entries[0].revents != 0 ? absl::OkStatus() : cancellation.reason();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Role>> FollowerRole::Start(Context context, const Venue& venue) {
  std::unique_ptr<FollowerRole> follower(new FollowerRole(std::move(context)));
  MUSTER_RETURN_IF_ERROR(follower->JoinLeader(venue));
  return follower;
}

FollowerRole::FollowerRole(Context context)
    : context_(std::move(context)), worker_(context_.worker) {}

absl::Status FollowerRole::JoinLeader(const Venue& venue) {
  const int leader_rank = worker_.rank() - worker_.shard().index;
  const absl::Duration timeout = context_.options.connect_timeout;
  const absl::Time deadline = MonotonicNow() + venue.Left(timeout);
  LeaderSearch search(venue.addresses(), venue.credential(),
                      {ReplicaId{leader_rank}, worker_.shard().count, context_.stage.number()});
  // The coordinator may still know a leader from before a restart, and then tells of its heir.
  absl::Status last_try;
  while (true) {
    const absl::StatusOr<LeaderSearch::Finding> found = search.Next(deadline);
    if (absl::IsDeadlineExceeded(found.status())) {
      return absl::DeadlineExceededError(
          absl::StrFormat("rank %d did not reach rank %d, which leads its replica, within %s: %s",
                          worker_.rank(), leader_rank, HumanDuration(timeout),
                          (last_try.ok() ? found.status() : last_try).message()));
    }
    if (!found.ok()) return venue.Explain(found.status());
    if (last_try.ok()) MUSTER_RETURN_IF_ERROR(worker_.Listen(found->coordinator));
    absl::StatusOr<UniqueFd> socket = Dial(found->leader, *found->outdated, deadline);
    last_try = socket.status();
    if (IsInterrupted(last_try) || absl::IsPermissionDenied(last_try)) return last_try;
    if (!last_try.ok()) {
      LogDebug(
          absl::StrFormat("rank %d waits for a leader: %s", worker_.rank(), last_try.message()));
      continue;
    }

    std::vector<Crew::Mate> leader;
    leader.push_back({leader_rank, *std::move(socket)});
    Crew::Options options = {.rank = worker_.rank(),
                             .silence_limit = found->leader.heartbeat_timeout,
                             .pulse = [this] { return OwnPulse(); },
                             .on_pulse =
                                 [this](std::size_t /*leader*/, const Pulse& pulse) {
                                   if (pulse.leave_now) leave_now_ = true;
                                   worker_.NoteMembersBusy(MonotonicNow() - pulse.members_idle_for);
                                 }};
    MUSTER_ASSIGN_OR_RETURN(crew_, Crew::Start(std::move(leader), std::move(options)));
    crew_->Send(Report{.address = worker_.listener().address()});
    return absl::OkStatus();
  }
}

absl::StatusOr<UniqueFd> FollowerRole::Dial(const Leader& leader, const Cancellation& outdated,
                                            absl::Time deadline) {
  Rendezvous rendezvous = CrewRendezvous(worker_.token(), worker_.rank(), leader.incarnation);
  rendezvous.timeout = deadline - MonotonicNow();
  rendezvous.cancellation = &outdated;
  rendezvous.peers.push_back({.rank = worker_.rank() - worker_.shard().index,
                              .address = worker_.peers().ToDial(leader.address),
                              .dial = true});
  MUSTER_ASSIGN_OR_RETURN(std::vector<UniqueFd> sockets,
                          ConnectPeers(worker_.listener(), rendezvous));
  MUSTER_RETURN_IF_ERROR(AwaitFirstWord(sockets[0].get(), outdated, deadline));
  return std::move(sockets[0]);
}

absl::StatusOr<Order> FollowerRole::Call(Report call) {
  if (call.kind == Report::Kind::kEndStep && !call.fault) {
    // This vote binds nobody. It shows at once if a peer is in another call, as after a skip.
    SetWaiting(true);
    const absl::Status result = worker_.links().Vote(step_, {}).status();
    SetWaiting(false);
    MUSTER_RETURN_IF_ERROR(worker_.Absorb(result));
    call.fault = worker_.TakeFault();
  }
  crew_->Send(std::move(call));
  while (true) {
    MUSTER_ASSIGN_OR_RETURN(Order order, crew_->Receive<Order>(0));
    if (order.kind == Order::Kind::kUnlink) {
      worker_.Unlink();
      continue;
    }
    if (order.kind == Order::Kind::kStep) {
      if (!worker_.linked()) return absl::DataLossError("the leader began a step with no quorum");
      step_ = order.step;
    } else if (order.kind == Order::Kind::kOutcome &&
               order.outcome == MemberMachine::Outcome::kRedo) {
      worker_.Unlink();
    }
    if (order.answers()) return order;
    MUSTER_ASSIGN_OR_RETURN(Report report, Obey(order));
    crew_->Send(std::move(report));
  }
}

absl::StatusOr<Report> FollowerRole::Obey(const Order& order) {
  if (order.kind == Order::Kind::kEnter) {
    MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> cancellation, Cancellation::Create());
    crew_->Watch(order.round, cancellation);
    MUSTER_RETURN_IF_ERROR(worker_.Link(order, std::move(cancellation)));
  }
  return order.uses_disk() ? DoOwnWork([&] { return worker_.Carry(order); }) : worker_.Carry(order);
}

absl::Status FollowerRole::Abandon(const absl::Status& error) {
  crew_->Quit(error);
  return error;
}

void FollowerRole::AnnounceStop() {
  stops_ = true;
  crew_->Send(OwnPulse());
}

void FollowerRole::SetWaiting(bool waiting) {
  waiting_ = waiting;
  ++calls_;
}

void FollowerRole::AddOwnWork(int depth) {
  own_work_ += depth;
  ++calls_;
}

void FollowerRole::NoteProgress() {
  if (own_work_ > 0) ++calls_;
}

void FollowerRole::Terminate() {
  if (!terminating_.exchange(true)) crew_->Send(OwnPulse());
}

void FollowerRole::LeaveNow() {
  if (!leave_now_.exchange(true)) crew_->Send(OwnPulse());
}

bool FollowerRole::leaves_now() { return leave_now_; }

Pulse FollowerRole::OwnPulse() const {
  const std::uint64_t calls = calls_;  // First, so that it is never newer than the rest.
  return {!waiting_,  calls, context_.wants_to_leave(), own_work_ > 0, terminating_,
          leave_now_, stops_};
}

}  // namespace muster
