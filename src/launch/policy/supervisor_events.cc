// What the Supervisor makes of the coordinator's events.

#include <algorithm>
#include <csignal>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/variants.h"
#include "launch/policy/supervisor.h"

namespace muster::launch {
namespace {

using Phase = SupervisedReplica::Phase;

// For workers to hear that the job has failed, and to say so in their own words.
constexpr absl::Duration kTimeToHearOfFailure = absl::Seconds(2);

}  // namespace

void Supervisor::OnEvent(absl::Time time, const Event& event) {
  // Workers may be starting. After a quorum, they may instead be kept out by its silent members.
  const bool noise = ending_ || (IsOneOf<event::Waiting>(event) && !any_connected_ &&
                                 env_.Status().quorum == QuorumId{});
  env_.Log(noise ? LogDebug : LevelOf(event, options_.node), Describe(event));
  if (IsOneOf<event::QuorumFormed, event::RolledBack, event::Finished>(event)) {
    std::string line = summary_.Note(event, env_.Status());
    if (!line.empty()) env_.Log(LogInfo, std::move(line));
  }
  drill_.OnEvent(time, event);
  const bool stale = std::visit(
      [&](const auto& which) {
        On(which);
        if constexpr (requires { which.launch; }) {
          const SupervisedReplica* replica = Find(which.replica, which.launch);
          return options_.owns(which.replica) && (replica == nullptr || replica->killed);
        }
        return false;
      },
      event);
  if (!stale) recoveries_.OnEvent(time, event);
}

SupervisedReplica* Supervisor::Find(ReplicaId rank, LaunchId launch) {
  if (!options_.owns(rank)) return nullptr;
  SupervisedReplica& replica = replicas_[ReplicaOf(rank)];
  return replica.running() && replica.launch == launch ? &replica : nullptr;
}

void Supervisor::On(const event::Connected& event) {
  any_connected_ = trains_ = true;
  if (SupervisedReplica* replica = Find(event.replica, event.launch)) {
    replica->connected = true;
    if (replica->drained && !replica->killed) replica->kill_at = absl::InfiniteFuture();
    replica->absent_since = absl::InfiniteFuture();
  }
}

void Supervisor::On(const event::Evicted& event) {
  SupervisedReplica* replica = Find(event.replica, event.launch);
  if (replica == nullptr || !replica->alive() || ending_) return;
  KillHung(*replica, absl::StrCat("hung (", event.reason, ")"));
}

void Supervisor::On(const event::QuorumFormed& event) {
  any_quorum_ = trains_ = true;
  for (SupervisedReplica& replica : replicas_) {
    replica.joined |= replica.connected && std::ranges::count(event.members, replica.rank) > 0;
  }
}

void Supervisor::On(const event::Committed& event) {
  SupervisedReplica* replica = Find(event.replica, event.launch);
  if (replica == nullptr) return;
  replica->committed = true;
  policies_[ReplicaOf(replica->rank)].OnCommit();
  exit_summary_.Clear(replica->rank);
}

void Supervisor::On(const event::Left& event) {
  if (SupervisedReplica* replica = Find(event.replica, event.launch)) replica->left_at = env_.Now();
}

void Supervisor::On(const event::RestartAsked& event) {
  SupervisedReplica* replica = Find(event.replica, event.launch);
  if (replica == nullptr || !replica->alive() || ending_ || replica->restart_asked) return;
  replica->restart_asked = true;
  replica->shards.StopPrograms(SIGTERM);
  replica->kill_at = env_.Now() + options_.grace_period;
}

void Supervisor::On(const event::Finished& event) {
  if (event.stage < finished_stages_) return;
  finished_stages_ = event.stage + 1;
  // What follows the loop may be theirs to do.
  for (SupervisedReplica& replica : replicas_) {
    if (replica.phase == Phase::kBackingOff) replica.start_at = env_.Now();
  }
}

void Supervisor::On(const event::Failed& event) {
  if (std::exchange(ending_, true)) return;
  exit_summary_.Fail(absl::AbortedError(event.error.message()));
  terminate_at_ = env_.Now() + kTimeToHearOfFailure;
  for (SupervisedReplica& replica : replicas_) CancelRestart(replica);
}

LogLevel LevelOf(const Event& event, int own_node) {
  if (const auto* change = std::get_if<event::NodeChanged>(&event)) {
    if (change->node == own_node) return LogDebug;
    if (!IsTrouble(event)) return LogInfo;
  }
  const bool has_own_line =
      IsOneOf<event::Evicted, event::QuorumBroken, event::Failed, event::Restarting>(event);
  return IsTrouble(event) && !has_own_line ? LogWarning : LogDebug;
}

void Supervisor::OnStatus(const JobStatus& job) {
  if (job.finished) On(event::Finished{job.step, job.stage});
  if (!job.failure.ok()) On(event::Failed{job.failure});
  any_quorum_ |= job.quorum != QuorumId{};
  // Workers that were cut off with this node need as long to be heard again.
  const bool settled = env_.Now() >= resumed_at_ + options_.quorum.heartbeat_timeout;
  for (const ReplicaStatus& status : job.replicas) {
    SupervisedReplica* const replica = Find(status.replica, status.launch);
    if (replica == nullptr) continue;
    if (!replica->connected) OnEvent(env_.Now(), event::Connected{status.replica, status.launch});
    replica->joined |= status.in_quorum;
    if (status.committed && !replica->committed) {
      OnEvent(env_.Now(), event::Committed{status.replica, status.launch, job.quorum, status.step});
    }
    if (status.evicted && settled) On(event::Evicted{status.replica, status.launch, "was evicted"});
  }
}

}  // namespace muster::launch
