// What the QuorumMachine reports of its job.

#include <algorithm>
#include <limits>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/text.h"
#include "base/time.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {
namespace {

Activity ActivityOf(const ReplicaRecord& process, bool in_quorum, bool follows) {
  using enum Activity;
  if (process.presence == Presence::kGone) return kGone;
  if (process.presence == Presence::kEnded) return kFinished;
  if (process.silent) return kSilent;
  if (process.stalled) return kStalled;
  if (process.presence != Presence::kConnected) return kDisconnected;
  if (follows && (!process.join || process.join->unfollowed.empty())) return kFollowing;
  if (process.join) return kWaiting;
  if (process.stuck) return kStuck;
  if (process.asked == Request::Kind::kSave) return kSaving;
  if (!in_quorum) return kNotJoined;
  return process.version ? kTraining : kHealing;
}

}  // namespace

void QuorumMachine::ReportWaiting() {
  std::string reason;
  const absl::Duration quiet = std::min(options_.heartbeat_timeout, absl::Seconds(5));
  if (waiting_since_ && now_ - *waiting_since_ >= quiet) {
    reason = Describe(wait_, decision_input());
  }
  if (std::string delay = last_quorum_ ? DescribeDelay() : ""; reason.empty())
    reason = std::move(delay);
  if (std::exchange(notice_, reason) == reason || reason.empty()) return;
  effects_.events.emplace_back(event::Waiting{reason});
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (process.join) Send(process, WaitNotice{reason});
  }
}

// Why a quorum that has not ended gets no further, if that is so.
std::string QuorumMachine::DescribeDelay() {
  const absl::Duration unusual = std::min(absl::Seconds(5), options_.step_timeout / 4);
  std::vector<ReplicaId> spared;
  std::vector<ReplicaId> slow;
  bool anyone_waits = false;
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (!process.monitored() || process.evicted ||
        last_quorum_->MemberOf(replica, process) == nullptr) {
      continue;
    }
    if (process.silent || process.stalled) {
      spared.push_back(replica);
    } else if (!process.in_program) {
      anyone_waits = true;
    } else if (process.last_heard - process.last_call >=
               // Until a step has been timed, a worker may well be compiling.
               std::max(unusual * (process.own_time > absl::ZeroDuration() ? 1 : 4),
                        4 * process.own_time)) {
      slow.push_back(replica);
    }
  }
  if (!anyone_waits) slow.clear();
  for (const ReplicaId replica : slow) replica_table_.Find(replica)->stuck = true;
  if (!spared.empty()) {
    return absl::StrFormat(
        "waiting for %s to respond, since no other replica has the state; "
        "--rollback-after gives up on such members",
        HumanRanks(spared));
  }
  if (slow.empty()) return "";
  return absl::StrFormat(
      "waiting for %s, busy in the program's own code for over %s (--step-timeout is %s); "
      "`muster status --stacks` shows where",
      HumanRanks(slow), HumanDuration(unusual), HumanDuration(options_.step_timeout));
}

ReplicaStatus QuorumMachine::StatusOf(ReplicaId replica, const ReplicaRecord& process) const {
  const QuorumMember* const member =
      last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr;
  const bool in_quorum = member != nullptr && process.monitored();
  return {.replica = replica,
          .launch = process.launch,
          .activity = ActivityOf(process, in_quorum, learners_.contains(replica)),
          .step = process.version ? process.version->step : process.followed_step,
          .connected = process.presence == Presence::kConnected,
          .in_quorum = in_quorum,
          .holds_state = last_quorum_ && last_quorum_->IsHolder(replica, process),
          .ended_normally = process.ended_normally,
          .name = process.name,
          .host = process.host,
          .committed = member != nullptr && member->committed,
          .evicted = process.evicted && process.monitored(),
          .draining = process.draining && process.monitored(),
          .own_time = process.own_time,
          .in_program_for = std::max(process.last_heard - process.last_call, absl::ZeroDuration()),
          .heard_ago = now_ - process.last_heard,
          .cost = process.cost};
}

bool QuorumMachine::Holds(ReplicaId replica, const ReplicaRecord& process) const {
  return process.ended_normally || (last_quorum_ && last_quorum_->IsHolder(replica, process));
}

std::optional<std::pair<ReplicaId, ReplicaId>> QuorumMachine::FindHolders() const {
  return holders_.Find(replica_table_, [this](ReplicaId replica, const ReplicaRecord& process) {
    return Holds(replica, process);
  });
}

JobStatus QuorumMachine::status(ReplicaId first, int count) const {
  JobStatus status = {
      .quorum = last_id(),
      .step = newest_step_,
      .total_steps = total_steps_.value_or(0),
      .finished = final_version_.has_value(),
      .failure = failure_,
      .ranks_per_replica = replica_table_.ranks_per_replica(),
      .checkpoint_step = checkpoint_step_,
      .checkpoint_age = checkpoint_step_ ? now_ - checkpoint_written_ : absl::ZeroDuration(),
      .stage = stage_};
  const auto& processes = replica_table_.processes();
  const auto begin = processes.lower_bound(first);
  const auto end = processes.lower_bound(ReplicaId{Raw(first) + count});
  for (auto at = begin; at != end; ++at) status.replicas.push_back(StatusOf(at->first, at->second));
  if (const auto holders = FindHolders()) {
    status.held_below = holders->first < first;
    status.held_above = Raw(holders->second) >= Raw(first) + count;
  }
  return status;
}

JobStatus QuorumMachine::status() const {
  JobStatus all = status(ReplicaId{0}, kMaxRanks);
  if (!ended()) {
    const Decision decision = Decide(decision_input());
    if (const auto* wait = std::get_if<decision::Wait>(&decision)) {
      all.waiting = Describe(*wait, decision_input());
    }
  }
  int position = -1;
  for (ReplicaStatus& replica : all.replicas) {
    if (last_quorum_ && last_quorum_->members.contains(replica.replica)) ++position;
    replica.spare = replica.in_quorum && options_.IsSpare(position);
    if (replica.spare && replica.activity == Activity::kTraining)
      replica.activity = Activity::kSpare;
    if (now_ >= stacks_asked_at_ + kStacksKept) continue;
    for (const auto& [shard, text] : replica_table_.Find(replica.replica)->stacks) {
      if (all.ranks_per_replica > 1)
        absl::StrAppendFormat(&replica.stack, "rank %d:\n", Raw(replica.replica) + shard);
      replica.stack += text;
    }
  }
  return all;
}

}  // namespace muster
