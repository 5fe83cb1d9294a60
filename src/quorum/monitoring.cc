// The part of QuorumMachine that evicts the unresponsive, and reports how the job stands.

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/text.h"
#include "base/time.h"
#include "quorum/quorum_machine.h"

namespace muster {
namespace {

const char* ActivityOf(const ReplicaRecord& process, bool in_quorum, bool spare) {
  if (process.presence == Presence::kGone) return "gone";
  if (process.presence == Presence::kEnded) return "finished";
  if (process.silent) return "silent";
  if (process.stalled) return "stalled";
  if (process.presence != Presence::kConnected) return "disconnected";
  if (process.join) return "waiting for a quorum";
  if (!in_quorum) return "not joined";
  if (!process.version) return "healing";
  return spare ? "spare" : "training";
}

}  // namespace

void QuorumMachine::Sweep() {
  // The floor bounds the work when many fall silent one after another.
  const absl::Duration floor = options_.heartbeat_timeout / 100;
  next_sweep_ = std::clamp(roster_.MarkSilent(now_), now_ + std::min(floor, absl::Milliseconds(50)),
                           now_ + std::min(options_.heartbeat_timeout / 4, absl::Seconds(1)));
  if (round_.first_join && now_ < *round_.first_join + options_.join_timeout) {
    next_sweep_ = std::min(next_sweep_, *round_.first_join + options_.join_timeout);
  }
  EvictUnresponsive();
  if (ended()) return;

  // A bench runs out, and a frozen replica wakes, without a new join.
  for (const auto& [replica, process] : roster_.processes()) {
    if (process.join && process.responsive() && !guard_.IsBenched(now_, replica)) WantChange();
  }
  Evaluate();
  ReportWaiting();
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
    if ((alone && process.silent) || (seated && !state_is_safe && !given_up && !ended())) continue;

    process.evicted = true;
    const std::string reason =
        process.silent ? "sent no heartbeat for " + HumanDuration(options_.heartbeat_timeout)
                       : "made no progress for " + HumanDuration(options_.step_timeout);
    effects_.events.emplace_back(event::Evicted{replica, process.launch, reason});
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
  if (reason.empty() && history_) {
    std::vector<ReplicaId> spared;
    for (const auto& [replica, process] : roster_.processes()) {
      const bool unresponsive = process.monitored() && (process.silent || process.stalled);
      if (unresponsive && !process.evicted && history_->SeatOf(replica, process) != nullptr) {
        spared.push_back(replica);
      }
    }
    if (!spared.empty()) {
      reason = absl::StrFormat(
          "waiting for %s to respond, since no other replica has the state; "
          "--rollback-after gives up on such members",
          HumanRanks(spared));
    }
  }
  if (std::exchange(notice_, reason) == reason || reason.empty()) return;
  effects_.events.emplace_back(event::Waiting{reason});
  for (const auto& [replica, process] : roster_.processes()) {
    if (process.join) Send(process, WaitNotice{reason});
  }
}

JobStatus QuorumMachine::status() const {
  JobStatus status = {.quorum = history_ ? history_->header.id : QuorumId{},
                      .step = newest_step_,
                      .total_steps = total_steps_.value_or(0),
                      .finished = final_version_.has_value(),
                      .failure = failure_,
                      .ranks_per_replica = roster_.ranks_per_replica()};
  if (!ended()) {
    const Decision decision = Decide(situation());
    if (const auto* wait = std::get_if<decision::Wait>(&decision)) {
      status.waiting = Describe(*wait, situation());
    }
  }
  int position = -1;
  for (const auto& [replica, process] : roster_.processes()) {
    if (history_ && history_->seats.contains(replica)) ++position;
    const bool in_quorum =
        history_ && history_->SeatOf(replica, process) != nullptr && process.monitored();
    const bool spare = in_quorum && options_.IsSpare(position);
    status.replicas.push_back({.replica = replica,
                               .launch = process.launch,
                               .activity = ActivityOf(process, in_quorum, spare),
                               .step = process.version ? process.version->step : 0,
                               .connected = process.presence == Presence::kConnected,
                               .in_quorum = in_quorum,
                               .holds_state = history_ && history_->IsHolder(replica, process),
                               .ended_normally = process.ended_normally,
                               .spare = spare});
  }
  return status;
}

}  // namespace muster
