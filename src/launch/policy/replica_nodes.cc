#include "launch/policy/replica_nodes.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

namespace muster::launch {
namespace {

using State = agents::ReplicaPart::State;

// For a coordinator that is being restarted to tell how the other nodes' ranks have ended.
constexpr absl::Duration kTimeToReturn = absl::Seconds(5);

void NoteSince(absl::Time& since, bool holds, absl::Time now) {
  since = holds ? std::min(since, now) : absl::InfiniteFuture();
}

}  // namespace

void ReplicaNodes::OnPlan(const std::optional<agents::ReplicaPlan>& plan) {
  if (plan) plan_ = *plan;
  const absl::Time now = env_.Now();
  NoteSince(outage_since_, !plan, now);
  NoteSince(lost_since_, plan && is_current() && !plan_.lost.empty(), now);
  NoteSince(absent_since_, plan && waits() && !plan_.absent.empty(), now);
}

bool ReplicaNodes::AskToStart() {
  if (outage_since_ != absl::InfiniteFuture()) return false;
  if (waits() && is_first() && is_current() && plan_.ready) return true;
  if (waits() && !is_first() && plan_.start == part_.start + 1 && plan_.launch != LaunchId{})
    return true;
  // It has no part in a start that it was not ready for.
  if (plan_.start > part_.start) {
    part_ = {.start = plan_.start};
  }
  Set(State::kReady);
  return false;
}

void ReplicaNodes::Withdraw() {
  if (waits()) Set(State::kIdle);
}

LaunchId ReplicaNodes::OnStart(LaunchId own) {
  part_ = {.start = part_.start + 1, .launch = is_first() ? own : plan_.launch};
  lost_since_ = absent_since_ = absl::InfiniteFuture();
  Set(State::kRunning);
  return part_.launch;
}

void ReplicaNodes::OnExit(const Exit& exit, int blame) {
  own_exit_ = exit;
  part_.exit = {.shard = exit.shard,
                .status = exit.status,
                .signal = exit.signal,
                .symptom = exit.start_error.empty() ? exit.symptom : DescribeExit(exit),
                .stages = exit.stages,
                .blame = blame,
                .drilled = exit.drilled};
  Set(State::kIdle);
}

void ReplicaNodes::Set(State state) {
  if (std::exchange(part_.state, state) != state) env_.ReportPart(part_);
}

bool ReplicaNodes::has_failed_elsewhere() const {
  return plan_.start > part_.start || (is_current() && plan_.failure);
}

absl::Time ReplicaNodes::lost_at() const { return lost_since_ + options_.quorum.heartbeat_timeout; }

absl::Time ReplicaNodes::outcome_due() const {
  const absl::Time alone_at = outage_since_ + kTimeToReturn;
  return plan_.running ? alone_at : std::min(alone_at, lost_at());
}

std::optional<Exit> ReplicaNodes::Outcome() const {
  if (plan_.start > part_.start) return own_exit_.clean() ? LossOf(options_.node) : own_exit_;
  if (env_.Now() >= outage_since_ + kTimeToReturn) return own_exit_;
  if (!is_current() || plan_.running) return std::nullopt;
  const std::optional<agents::PartExit>& failure = plan_.failure;
  // Shard 0 has had the result, which is all that a lost node's ranks were needed for.
  if (!failure && (plan_.lost.empty() || plan_.first_succeeded)) return own_exit_;
  if (!failure && env_.Now() < lost_at()) return std::nullopt;
  if (!plan_.lost.empty() && (!failure || failure->blame < kBlameForSymptom))
    return LossOf(plan_.lost.front());
  if (failure->shard == own_exit_.shard && !own_exit_.clean()) return own_exit_;
  return Exit{.status = failure->status,
              .signal = failure->signal,
              .symptom = failure->symptom,
              .shard = failure->shard,
              .stages = failure->stages,
              .drilled = failure->drilled};
}

Exit ReplicaNodes::LossOf(int node) const {
  return {.symptom = absl::StrFormat("was lost with host %d", node),
          .shard = node * options_.workers % options_.ranks_per_replica};
}

}  // namespace muster::launch
