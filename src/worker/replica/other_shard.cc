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

// The first shard says nothing until the last of the others has called.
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

absl::StatusOr<std::unique_ptr<ShardRole>> OtherShardRole::Start(Context context,
                                                                 const Bootstrap& bootstrap) {
  std::unique_ptr<OtherShardRole> role(new OtherShardRole(std::move(context)));
  MUSTER_RETURN_IF_ERROR(role->JoinFirstShard(bootstrap));
  return role;
}

OtherShardRole::OtherShardRole(Context context)
    : context_(std::move(context)), executor_(context_.executor) {}

absl::Status OtherShardRole::JoinFirstShard(const Bootstrap& bootstrap) {
  const int first_rank = executor_.rank() - executor_.shard().index;
  const absl::Duration timeout = context_.options.connect_timeout;
  const absl::Time deadline = MonotonicNow() + bootstrap.Left(timeout);
  FirstShardLookup search(
      bootstrap.addresses(), bootstrap.credential(),
      {ReplicaId{first_rank}, executor_.shard().count, context_.stage.number()});
  // The coordinator may still know a first shard from before a restart, and then tells of its
  // successor.
  absl::Status last_try;
  while (true) {
    const absl::StatusOr<FirstShardLookup::Result> found = search.Next(deadline);
    if (absl::IsDeadlineExceeded(found.status())) {
      return absl::DeadlineExceededError(
          absl::StrFormat("rank %d did not reach rank %d, which leads its replica, within %s: %s",
                          executor_.rank(), first_rank, HumanDuration(timeout),
                          (last_try.ok() ? found.status() : last_try).message()));
    }
    if (!found.ok()) return bootstrap.Explain(found.status());
    if (last_try.ok()) MUSTER_RETURN_IF_ERROR(executor_.Listen(found->coordinator));
    absl::StatusOr<UniqueFd> socket = Dial(found->first_shard, *found->outdated, deadline);
    last_try = socket.status();
    if (IsInterrupted(last_try) || absl::IsPermissionDenied(last_try)) return last_try;
    if (!last_try.ok()) {
      LogDebug(absl::StrFormat("rank %d waits for its replica's first rank: %s", executor_.rank(),
                               last_try.message()));
      continue;
    }

    std::vector<ShardControl::Peer> first_shard;
    first_shard.push_back({first_rank, *std::move(socket)});
    ShardControl::Options options = {
        .rank = executor_.rank(),
        .silence_limit = found->first_shard.heartbeat_timeout,
        .heartbeat = [this] { return OwnHeartbeat(); },
        .on_heartbeat =
            [this](std::size_t /*first_shard*/, const ShardHeartbeat& heartbeat) {
              if (heartbeat.leave_now) leave_now_ = true;
              executor_.NoteMembersBusy(MonotonicNow() - heartbeat.members_idle_for);
            }};
    MUSTER_ASSIGN_OR_RETURN(control_,
                            ShardControl::Start(std::move(first_shard), std::move(options)));
    control_->Send(ShardReport{.address = executor_.listener().address()});
    return absl::OkStatus();
  }
}

absl::StatusOr<UniqueFd> OtherShardRole::Dial(const LookupResponse& first_shard,
                                              const Cancellation& outdated, absl::Time deadline) {
  Rendezvous rendezvous =
      ShardRendezvous(executor_.token(), executor_.rank(), first_shard.incarnation);
  rendezvous.timeout = deadline - MonotonicNow();
  rendezvous.cancellation = &outdated;
  rendezvous.peers.push_back({.rank = executor_.rank() - executor_.shard().index,
                              .address = executor_.peers().ToDial(first_shard.address),
                              .dial = true});
  MUSTER_ASSIGN_OR_RETURN(std::vector<UniqueFd> sockets,
                          ConnectPeers(executor_.listener(), rendezvous));
  MUSTER_RETURN_IF_ERROR(AwaitFirstWord(sockets[0].get(), outdated, deadline));
  return std::move(sockets[0]);
}

absl::StatusOr<ShardCommand> OtherShardRole::Call(ShardReport call) {
  if (call.kind == ShardReport::Kind::kEndStep && !call.fault) {
    // This vote binds nobody. It shows at once if a peer is in another call, as after a skip.
    SetWaiting(true);
    const absl::Status result = executor_.links().Vote(step_, {}).status();
    SetWaiting(false);
    MUSTER_RETURN_IF_ERROR(executor_.RecordLinkError(result));
    call.fault = executor_.TakeFault();
  }
  control_->Send(std::move(call));
  while (true) {
    MUSTER_ASSIGN_OR_RETURN(ShardCommand command, control_->Receive<ShardCommand>(0));
    if (command.kind == ShardCommand::Kind::kUnlink) {
      executor_.Unlink();
      continue;
    }
    if (command.kind == ShardCommand::Kind::kStep) {
      if (!executor_.linked())
        return absl::DataLossError("the replica's first rank began a step with no quorum");
      step_ = command.step;
    } else if (command.kind == ShardCommand::Kind::kOutcome &&
               command.outcome == MemberMachine::Outcome::kRedo) {
      executor_.Unlink();
    }
    if (command.answers()) return command;
    MUSTER_ASSIGN_OR_RETURN(ShardReport report, ExecuteCommand(command));
    control_->Send(std::move(report));
  }
}

absl::StatusOr<ShardReport> OtherShardRole::ExecuteCommand(const ShardCommand& command) {
  if (command.kind == ShardCommand::Kind::kEnter) {
    MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> cancellation, Cancellation::Create());
    control_->Watch(command.round, cancellation);
    MUSTER_RETURN_IF_ERROR(executor_.Link(command, std::move(cancellation)));
  }
  return command.uses_disk() ? DoOwnWork([&] { return executor_.Execute(command); })
                             : executor_.Execute(command);
}

absl::Status OtherShardRole::Abandon(const absl::Status& error) {
  control_->Quit(error);
  return error;
}

void OtherShardRole::AnnounceStop() {
  stops_ = true;
  control_->Send(OwnHeartbeat());
}

void OtherShardRole::SetWaiting(bool waiting) {
  waiting_ = waiting;
  ++calls_;
}

void OtherShardRole::AddOwnWork(int depth) {
  own_work_ += depth;
  ++calls_;
}

void OtherShardRole::NoteProgress() {
  if (own_work_ > 0) ++calls_;
}

void OtherShardRole::Terminate() {
  if (!terminating_.exchange(true)) control_->Send(OwnHeartbeat());
}

void OtherShardRole::LeaveNow() {
  if (!leave_now_.exchange(true)) control_->Send(OwnHeartbeat());
}

bool OtherShardRole::leaves_now() { return leave_now_; }

ShardHeartbeat OtherShardRole::OwnHeartbeat() const {
  const std::uint64_t calls = calls_;  // First, so that it is never newer than the rest.
  return {!waiting_,  calls, context_.wants_to_leave(), own_work_ > 0, terminating_,
          leave_now_, stops_};
}

}  // namespace muster
