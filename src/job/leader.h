#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "client/member_session.h"
#include "job/checkpoint_plan.h"
#include "job/crew.h"
#include "job/role.h"

namespace muster {

// The first rank of a replica, or its only one. It is the member that the coordinator knows, and
// carries out the MemberMachine's directives with the replica's other ranks.
class LeaderRole final : public Role {
 public:
  // Blocks until the coordinator has admitted it and its followers have called.
  static absl::StatusOr<std::unique_ptr<Role>> Start(Context context, const Venue& venue);

  absl::StatusOr<Order> Call(Report call) override;
  absl::Status Abandon(const absl::Status& error) override;
  void SetWaiting(bool waiting) override;

 private:
  using Directive = MemberMachine::Directive;
  using Outcome = MemberMachine::Outcome;

  LeaderRole(Context context, const Venue& venue);

  // The replica's other ranks.
  absl::Status GatherFollowers(const Venue& venue);
  void OnPulse(std::size_t follower, const Pulse& pulse);
  void NoteProgress(const MemberSession::Access& machine);
  absl::Status Collect(Report& all);
  absl::StatusOr<Report> Have(const Order& order);

  // Between steps.
  absl::StatusOr<Order> AdvanceToStep(const Report& call);
  absl::StatusOr<Directive> AwaitDirective();
  absl::Status Await(absl::FunctionRef<bool(MemberSession::Access&)> done);
  absl::Status Enter();
  absl::Status LinkAndHeal(Order& enter, std::shared_ptr<Cancellation> cancellation);
  absl::StatusOr<Order> End();

  // Checkpoints.
  absl::Status Resume();
  bool IsCheckpointDue(bool writing);
  absl::Status Write();
  absl::Status WriteIfMissing(int turns);

  // At the end of a step.
  absl::StatusOr<Order> EndStep(const Report& call);
  absl::StatusOr<Outcome> Vote(bool skip);
  absl::Status Tally(const MemberMachine::Vote& vote, std::optional<std::uint64_t> hash);
  absl::StatusOr<std::uint64_t> HashState();
  void LeaveQuorum();

  const Context context_;
  ShardWorker& worker_;
  const Incarnation incarnation_;
  std::optional<CheckpointPlan> plan_;
  std::string follower_addresses_;  // Each ends in a newline.

  std::optional<std::int64_t> total_steps_;
  std::int64_t step_ = 0;
  std::uint64_t round_ = 0;
  int position_ = 0;  // In the last quorum that it entered.
  // What the program's memory holds, even once the machine has ended and forgotten that.
  std::optional<Version> intact_;
  // A member may skip without making the step's collectives, which puts it out of step with the
  // others. It then brings the wish to the next quorum, where all skip before any computes.
  std::optional<std::int64_t> skip_wanted_;
  bool skip_agreed_ = false;

  // The session's lock guards these two.
  bool waiting_ = true;
  std::vector<Pulse> pulses_;

  MemberSession session_;
  std::unique_ptr<Crew> crew_;  // Its thread uses the session.
};

}  // namespace muster
