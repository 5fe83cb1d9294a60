#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "base/time.h"
#include "protocol/quorum/shares.h"
#include "rpc/client/member_session.h"
#include "worker/replica/all_shards.h"
#include "worker/replica/follower.h"
#include "worker/replica/replica_checkpoints.h"
#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"

namespace muster {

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
  absl::Status NoteWarm() override { return follower_->JoinWhileWaiting(); }
  void Terminate() override { session_.machine()->Terminate(MonotonicNow()); }
  void NoteLeaveWanted() override;
  void LeaveNow() override;
  bool leaves_now() override { return leave_now_ || session_.machine()->must_leave_now(); }

 private:
  using Directive = MemberMachine::Directive;
  using Outcome = MemberMachine::Outcome;

  static bool IsFresh(const Version& version) { return version.quorum == QuorumId{}; }

  // The replica's other ranks.
  absl::Status GatherOtherShards(const Bootstrap& bootstrap);
  void OnHeartbeat(std::size_t other, const shard::Heartbeat& heartbeat);
  shard::Heartbeat OwnHeartbeat();
  void NoteActivity() override { NoteActivity(session_.machine()); }
  void NoteActivity(const MemberSession::Access& machine);

  void ReportStacks();

  // Between steps.
  absl::StatusOr<shard::Answer> AdvanceToStep(const shard::Call& call);
  absl::StatusOr<Directive> AwaitDirective();
  shard::BeginStep BeginStep();
  absl::Status Await(absl::FunctionRef<bool(MemberSession::Access&)> done);
  absl::StatusOr<shard::Answer> End();

  // Into a quorum, in first_shard_entry.cc.
  absl::Status Begin();
  absl::StatusOr<std::optional<shard::BeginStep>> Follow();
  absl::Status Enter();
  absl::Status LockFolder(const Quorum& quorum);
  absl::Status Link(shard::Enter& enter, std::shared_ptr<Cancellation> cancellation);
  absl::Status Heal(const Quorum& quorum, std::uint64_t& state_bytes);
  absl::Status NoteHealed(const Version& base, HealReport report);
  absl::Status AwaitMembers(const Quorum& quorum, std::uint64_t state_bytes);

  // Checkpoints.
  absl::Status Resume();
  absl::Status Load();
  absl::Status Save();
  absl::Status NoteWrite();
  void LogResumption(const Quorum& quorum) const;

  // At the end of a step, in first_shard_vote.cc.
  absl::StatusOr<shard::Answer> EndStep(const shard::Call& call, const shard::EndStep& end);
  absl::StatusOr<Outcome> Vote(bool skip, bool stop, bool writing);
  bool IsComparisonDue(bool stop) const;
  absl::Status Review();
  int MostWriters();
  absl::Status WriteShareOnLeaving();
  absl::Status WriteCheckpoint(const CheckpointPlan::Proposal& own,
                               const CheckpointPlan::Proposal& all);
  absl::StatusOr<std::optional<QuorumLinks::Comparison>> Compare(bool hashes,
                                                                 CheckpointPlan::Proposal proposal);
  absl::StatusOr<std::uint64_t> HashState();
  absl::Status LeaveOnError(const absl::Status& result);
  void LeaveQuorum(Fault fault);

  const Incarnation incarnation_;
  const bool supervised_;
  std::optional<ReplicaCheckpoints> checkpoints_;
  std::vector<std::string> addresses_;  // Of the replica's ranks.

  std::optional<std::int64_t> total_steps_;
  std::int64_t step_ = 0;
  std::uint64_t round_ = 0;
  // Of the last quorum that it entered.
  int position_ = 0;
  int members_ = 1;
  std::uint64_t generation_ = 0;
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

  std::optional<Follower> follower_;  // Until the first heal or step.
  // A learner that is behind enters all the same, with no share, and has the members' hash to
  // reach.
  std::optional<std::uint64_t> late_hash_;
  std::vector<int> late_;  // The positions of all such, until the quorum's first commit.
  bool resumes_ = false;   // The program is in an attempt that has failed.
  bool resumed_ = false;   // By any member, in this quorum's first attempt.
  bool starts_quorum_ = false;
  ShareBalancer balancer_;

  std::vector<shard::Heartbeat> heartbeats_;  // The session's lock guards them.
  MemberSession session_;
  std::unique_ptr<ShardControl> control_;  // Its thread uses the session.
  const AllShards shards_ = {executor_, control_};
  std::atomic<bool> has_shards_ = false;
};

}  // namespace muster
