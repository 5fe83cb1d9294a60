#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "rpc/client/member_session.h"
#include "worker/replica/replica_checkpoints.h"
#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"

namespace muster {

// The first rank of a replica, or its only one. It is the member that the coordinator knows, and
// carries out the MemberMachine's directives with the replica's other ranks.
class FirstShardRole final : public ShardRole {
 public:
  // Blocks until the coordinator has admitted it and the other shards have called.
  static absl::StatusOr<std::unique_ptr<ShardRole>> Start(Context context,
                                                          const Bootstrap& bootstrap);

  absl::StatusOr<ShardCommand> Call(ShardReport call) override;
  absl::Status Abandon(const absl::Status& error) override;
  void AnnounceStop() override;
  void SetWaiting(bool waiting) override;
  void NoteProgress() override;
  void Terminate() override;
  void LeaveNow() override;
  bool leaves_now() override;

 private:
  using Directive = MemberMachine::Directive;
  using Outcome = MemberMachine::Outcome;

  FirstShardRole(Context context, const Bootstrap& bootstrap);

  // The replica's other ranks.
  absl::Status GatherOtherShards(const Bootstrap& bootstrap);
  void OnHeartbeat(std::size_t other, const ShardHeartbeat& heartbeat);
  ShardHeartbeat OwnHeartbeat();
  void AddOwnWork(int depth) override;
  void NoteActivity(const MemberSession::Access& machine);
  absl::Status Collect(ShardReport& all);
  absl::StatusOr<ShardReport> RunOnAllShards(const ShardCommand& command);

  // Between steps.
  absl::StatusOr<ShardCommand> AdvanceToStep(const ShardReport& call);
  absl::StatusOr<Directive> AwaitDirective();
  absl::Status Await(absl::FunctionRef<bool(MemberSession::Access&)> done);
  absl::Status Enter();
  absl::Status LockFolder(const Quorum& quorum);
  absl::Status Link(ShardCommand& enter, std::shared_ptr<Cancellation> cancellation);
  absl::Status Transfer(const Quorum& quorum);
  absl::StatusOr<ShardCommand> End();

  // Checkpoints.
  absl::Status Resume();
  absl::Status Load();
  absl::Status Save();
  absl::Status NoteWrite();
  void LogResumption(const Quorum& quorum) const;

  // At the end of a step.
  absl::StatusOr<ShardCommand> EndStep(const ShardReport& call);
  absl::StatusOr<Outcome> Vote(const ShardReport& call);
  bool IsComparisonDue(bool stop) const;
  absl::Status Review();
  absl::StatusOr<std::optional<CheckpointPlan::Proposal>> Compare(
      bool hashes, CheckpointPlan::Proposal proposal);
  absl::StatusOr<std::uint64_t> HashState();
  void LeaveQuorum();
  void LeaveQuorum(Fault fault);

  const Context context_;
  ShardExecutor& executor_;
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

  // The session's lock guards these four.
  bool waiting_ = true;
  int own_work_ = 0;
  bool leave_now_ = false;
  std::vector<ShardHeartbeat> heartbeats_;

  MemberSession session_;
  std::unique_ptr<ShardControl> control_;  // Its thread uses the session.
};

}  // namespace muster
