#include <array>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "muster/interrupt.h"
#include "rpc/client/first_shard_lookup.h"
#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"
#include "worker/replica/stack_dump.h"

namespace muster {
namespace {

// Any rank of a replica but its first. It asks the coordinator only where the first is.
class OtherShardRole final : public ShardRole {
 public:
  explicit OtherShardRole(Context context) : ShardRole(std::move(context)) {}

  absl::Status JoinFirstShard(const Bootstrap& bootstrap) {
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
      absl::StatusOr<Connection> socket = Dial(found->first_shard, *found->outdated, deadline);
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
          .heartbeat =
              [this] {
                shard::Heartbeat heartbeat = OwnHeartbeat();
                if (std::exchange(stack_wanted_, false)) heartbeat.stack = CaptureStack();
                return heartbeat;
              },
          .on_heartbeat =
              [this](std::size_t /*first_shard*/, const shard::Heartbeat& heartbeat) {
                if (heartbeat.leave_now) leave_now_ = true;
                executor_.NoteMembersBusy(MonotonicNow() - heartbeat.members_idle_for);
                if (heartbeat.wants_stack) stack_wanted_ = true;
              }};
      MUSTER_ASSIGN_OR_RETURN(control_,
                              ShardControl::Start(std::move(first_shard), std::move(options)));
      control_->Send(shard::Hello{executor_.listener().address()});
      return absl::OkStatus();
    }
  }

  absl::StatusOr<shard::Answer> Call(shard::Call call) override {
    if (std::holds_alternative<shard::EndStep>(call.kind) && !call.fault && is_member_) {
      // This vote binds nobody. It shows at once if a peer is in another call, as after a skip.
      SetWaiting(true);
      const absl::Status result = executor_.links().Vote(step_, {}).status();
      SetWaiting(false);
      MUSTER_ASSIGN_OR_RETURN(call.fault, executor_.CheckLinks(result));
    }
    control_->Send(std::move(call));
    while (true) {
      MUSTER_ASSIGN_OR_RETURN(const shard::Command command, control_->Receive<shard::Command>(0));
      MUSTER_RETURN_IF_ERROR(
          std::visit([this](const auto& kind) { return Execute(kind); }, command));
      if (const auto* answer = std::get_if<shard::Answer>(&command)) return *answer;
    }
  }

  absl::Status Abandon(const absl::Status& error) override {
    control_->Quit(error);
    return error;
  }

  void AnnounceStop() override { Announce(stops_); }
  void Terminate() override { Announce(terminating_); }
  void LeaveNow() override { Announce(leave_now_); }

 private:
  absl::StatusOr<Connection> Dial(const LookupResponse& first_shard, const Cancellation& outdated,
                                  absl::Time deadline) {
    Rendezvous rendezvous =
        ShardRendezvous(executor_.token(), executor_.rank(), first_shard.incarnation);
    rendezvous.timeout = deadline - MonotonicNow();
    rendezvous.cancellation = &outdated;
    rendezvous.peers.push_back({.rank = executor_.rank() - executor_.shard().index,
                                .address = executor_.peers().ToDial(first_shard.address),
                                .dial = true});
    MUSTER_ASSIGN_OR_RETURN(std::vector<Connection> met,
                            ConnectPeers(executor_.listener(), rendezvous));
    // The first shard says nothing until the last of the others has called.
    std::array<pollfd, 2> entries = {{met[0].Watch(POLLIN), {outdated.fd(), POLLIN, 0}}};
    MUSTER_ASSIGN_OR_RETURN(const bool ready, WaitReady(entries, deadline));
    if (!ready)
      return absl::DeadlineExceededError("it is still waiting for another rank of the replica");
    if (entries[0].revents == 0) return outdated.reason();
    return std::move(met[0]);
  }

  absl::Status Execute(const shard::Enter& enter) {
    MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> cancellation, Cancellation::Create());
    control_->Watch(enter.round, cancellation);
    return Report(executor_.Link(enter, std::move(cancellation)));
  }

  absl::Status Execute(shard::Unlink /*command*/) {
    executor_.Unlink();
    return absl::OkStatus();
  }

  absl::Status Execute(const shard::Follow& command) {
    if (command.kind != shard::Follow::Kind::kFetch) return Report(executor_.Execute(command));
    MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> cancellation, Cancellation::Create());
    control_->Watch(command.round, cancellation);
    return Report(executor_.Follow(command, cancellation));
  }

  absl::Status Execute(shard::Skipped skipped) {
    executor_.NoteSkipped(skipped.step);
    return absl::OkStatus();
  }

  absl::Status Execute(const shard::UseDisk& command) {
    return Report(DoOwnWork([&] { return executor_.Execute(command); }));
  }

  absl::Status Execute(const shard::Answer& answer) {
    if (const auto* begin = std::get_if<shard::BeginStep>(&answer)) {
      step_ = begin->step;
      is_member_ = begin->role == shard::Role::kMember;
    }
    const auto* outcome = std::get_if<MemberMachine::Outcome>(&answer);
    if (outcome != nullptr && *outcome == MemberMachine::Outcome::kRedo) executor_.Unlink();
    return absl::OkStatus();
  }

  absl::Status Execute(const auto& command) { return Report(executor_.Execute(command)); }

  absl::Status Report(const auto& report) {
    if (report.ok()) control_->Send(*report);
    return report.status();
  }

  void NoteActivity() override { ++calls_; }

  // Sets one of the heartbeat's flags, and tells the first shard at once.
  void Announce(std::atomic<bool>& flag) {
    if (!flag.exchange(true)) control_->Send(OwnHeartbeat());
  }

  shard::Heartbeat OwnHeartbeat() const {
    const std::uint64_t calls = calls_;  // First, so that it is never newer than the rest.
    return {!waiting_,  calls, context_.wants_to_leave(), own_work_ > 0, terminating_,
            leave_now_, stops_};
  }

  std::int64_t step_ = 0;
  bool is_member_ = false;
  bool stack_wanted_ = false;  // For the thread of `control_` alone.
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<bool> terminating_ = false;
  std::atomic<bool> stops_ = false;
  std::unique_ptr<ShardControl> control_;  // Its thread uses the above.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShardRole>> StartOtherShard(ShardRole::Context context,
                                                           const Bootstrap& bootstrap) {
  auto role = std::make_unique<OtherShardRole>(std::move(context));
  MUSTER_RETURN_IF_ERROR(role->JoinFirstShard(bootstrap));
  return role;
}

}  // namespace muster
