// The part of QuorumMachine that evicts the unresponsive, and reports how the job stands.

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/text.h"
#include "base/time.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {
namespace {

constexpr const char* kTraining = "training";

const char* ActivityOf(const ReplicaRecord& process, bool in_quorum) {
  if (process.presence == Presence::kGone) return "gone";
  if (process.presence == Presence::kEnded) return "finished";
  if (process.silent) return "silent";
  if (process.stalled) return "stalled";
  if (process.presence != Presence::kConnected) return "disconnected";
  if (process.join) return "waiting for a quorum";
  if (process.asked == Request::Kind::kSave) return "saving";
  if (!in_quorum) return "not joined";
  return process.version ? kTraining : "healing";
}

}  // namespace

void QuorumMachine::Sweep() {
  // The floor bounds the work when many fall silent one after another.
  const absl::Duration floor = options_.heartbeat_timeout / 100;
  next_sweep_ = std::clamp(roster_.MarkSilent(now_), now_ + std::min(floor, absl::Milliseconds(50)),
                           now_ + std::min(options_.heartbeat_timeout / 4, absl::Seconds(1)));
  for (const absl::Duration wait : {options_.join_timeout, kTimeToCompare}) {
    if (round_.first_join && now_ < *round_.first_join + wait) {
      next_sweep_ = std::min(next_sweep_, *round_.first_join + wait);
    }
  }
  next_sweep_ = std::min(next_sweep_, roster_.MarkMissing(now_));
  holders_.IncludeAll();
  EvictUnresponsive();
  if (ended()) return;

  // A bench runs out, and a frozen replica wakes, without a new join.
  for (const auto& [replica, process] : roster_.processes()) {
    if (process.join && process.responsive() && !guard_.IsBenched(now_, replica)) WantChange();
  }
  HurryIfAllTerminate();
  Evaluate();
  ReportWaiting();
}

// With nobody left to train on, a step that is under way only stands between the state and its
// checkpoint.
void QuorumMachine::HurryIfAllTerminate() {
  if (!history_ || std::ranges::any_of(roster_.processes(), [&](const auto& entry) {
        const ReplicaRecord& process = entry.second;
        return history_->IsHolder(entry.first, process) && !process.terminating &&
               !(process.join && process.join->leaving);
      })) {
    return;
  }
  for (const auto& [replica, process] : roster_.processes()) {
    if (process.terminating && !process.join) Send(process, Dismissal{.at_once = true});
  }
}

void QuorumMachine::EvictUnresponsive() {
  // Only a recent word counts: when all fall silent together, the fault is the network's.
  const bool state_is_safe =
      history_ && std::ranges::any_of(roster_.processes(), [&](const auto& entry) {
        return history_->IsHolder(entry.first, entry.second) &&
               now_ - entry.second.last_heard < options_.heartbeat_timeout / 2;
      });
  const bool alone = roster_.expected() == 1 && roster_.processes().size() == 1;

  for (auto& [replica, process] : roster_.processes()) {
    if (!process.monitored() || process.evicted || !(process.silent || process.stalled)) continue;
    const bool seated = history_ && history_->SeatOf(replica, process) != nullptr;
    const bool given_up = now_ - process.last_vouched >= options_.rollback_after;
    // A supervisor kills it and confirms that, so the job can safely go back to its checkpoint.
    const bool hung = process.launch != LaunchId{} &&
                      (!process.silent || now_ - process.last_heard >= options_.step_timeout);
    const bool needed =
        (alone && process.silent) || (seated && !state_is_safe && !given_up && !ended());
    if (needed && !hung) continue;

    process.evicted = true;
    const std::string reason =
        process.silent ? "sent no heartbeat for " + HumanDuration(options_.heartbeat_timeout)
                       : "made no progress for " + HumanDuration(options_.step_timeout);
    effects_.events.emplace_back(
        event::Evicted{replica, process.launch, reason,
                       now_ - (process.silent ? process.last_heard : process.last_call)});
    if (seated) {
      guard_.NoteOtherCause();
      Break(absl::StrFormat("rank %d %s", Raw(replica), reason));
    }
  }
}

void QuorumMachine::ReportWaiting() {
  std::string reason;
  const absl::Duration quiet = std::min(options_.heartbeat_timeout, absl::Seconds(5));
  if (waiting_since_ && now_ - *waiting_since_ >= quiet) {
    reason = Describe(wait_, situation());
  }
  if (reason.empty() && history_) reason = DescribeDelay();
  if (std::exchange(notice_, reason) == reason || reason.empty()) return;
  effects_.events.emplace_back(event::Waiting{reason});
  for (const auto& [replica, process] : roster_.processes()) {
    if (process.join) Send(process, WaitNotice{reason});
  }
}

// Why a quorum that has not ended gets no further, if that is so.
std::string QuorumMachine::DescribeDelay() const {
  const absl::Duration unusual = std::min(absl::Seconds(30), options_.step_timeout / 4);
  std::vector<ReplicaId> spared;
  std::vector<ReplicaId> slow;
  bool anyone_waits = false;
  for (const auto& [replica, process] : roster_.processes()) {
    if (!process.monitored() || process.evicted || history_->SeatOf(replica, process) == nullptr) {
      continue;
    }
    if (process.silent || process.stalled) {
      spared.push_back(replica);
    } else if (!process.in_program) {
      anyone_waits = true;
    } else if (process.last_heard - process.last_call >= std::max(unusual, 4 * process.own_time)) {
      slow.push_back(replica);
    }
  }
  if (!spared.empty()) {
    return absl::StrFormat(
        "waiting for %s to respond, since no other replica has the state; "
        "--rollback-after gives up on such members",
        HumanRanks(spared));
  }
  if (slow.empty() || !anyone_waits) return "";
  return absl::StrFormat(
      "waiting for %s, busy in the program's own code for over %s (--step-timeout is %s)",
      HumanRanks(slow), HumanDuration(unusual), HumanDuration(options_.step_timeout));
}

ReplicaStatus QuorumMachine::StatusOf(ReplicaId replica, const ReplicaRecord& process) const {
  const Seat* const seat = history_ ? history_->SeatOf(replica, process) : nullptr;
  const bool in_quorum = seat != nullptr && process.monitored();
  return {.replica = replica,
          .launch = process.launch,
          .activity = ActivityOf(process, in_quorum),
          .step = process.version ? process.version->step : 0,
          .connected = process.presence == Presence::kConnected,
          .in_quorum = in_quorum,
          .holds_state = history_ && history_->IsHolder(replica, process),
          .ended_normally = process.ended_normally,
          .name = process.name,
          .host = process.host,
          .committed = seat != nullptr && seat->committed,
          .evicted = process.evicted && process.monitored(),
          .draining = process.draining && process.monitored(),
          .own_time = process.own_time,
          .in_program_for = std::max(process.last_heard - process.last_call, absl::ZeroDuration()),
          .heard_ago = now_ - process.last_heard};
}

bool QuorumMachine::Holds(ReplicaId replica, const ReplicaRecord& process) const {
  return process.ended_normally || (history_ && history_->IsHolder(replica, process));
}

std::optional<std::pair<ReplicaId, ReplicaId>> QuorumMachine::FindHolders() const {
  return holders_.Find(roster_, [this](ReplicaId replica, const ReplicaRecord& process) {
    return Holds(replica, process);
  });
}

JobStatus QuorumMachine::status(ReplicaId first, int count) const {
  JobStatus status = {.quorum = last_id(),
                      .step = newest_step_,
                      .total_steps = total_steps_.value_or(0),
                      .finished = final_version_.has_value(),
                      .failure = failure_,
                      .ranks_per_replica = roster_.ranks_per_replica(),
                      .stage = stage_};
  const auto& processes = roster_.processes();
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
    const Decision decision = Decide(situation());
    if (const auto* wait = std::get_if<decision::Wait>(&decision)) {
      all.waiting = Describe(*wait, situation());
    }
  }
  int position = -1;
  for (ReplicaStatus& replica : all.replicas) {
    if (history_ && history_->seats.contains(replica.replica)) ++position;
    replica.spare = replica.in_quorum && options_.IsSpare(position);
    if (replica.spare && replica.activity == kTraining) replica.activity = "spare";
  }
  return all;
}

}  // namespace muster
