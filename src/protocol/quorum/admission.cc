// The part of QuorumMachine that lets members in, and learns from them a history that it has lost.

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {

void QuorumMachine::Greet(ConnectionId from, const Greeting& greeting) {
  if (const absl::Status error = CheckAdmissible(greeting); !error.ok()) {
    // One that was released while it was leaving may have missed that.
    const ReplicaRecord* known = roster_.Find(greeting.replica, greeting.incarnation);
    if (known != nullptr && known->presence == Presence::kGone) {
      effects_.send.emplace_back(from, known->released.value_or(Released{}));
    }
    if (absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error)) {
      effects_.events.emplace_back(event::Misconfigured{std::string(error.message())});
    }
    TurnAway(from, error);
    return;
  }

  const int nodes = options_.expected_replicas;
  if (Raw(greeting.replica) < nodes && greeting.world_size != nodes &&
      !std::exchange(world_size_questioned_, true)) {
    effects_.events.emplace_back(event::Misconfigured{absl::StrFormat(
        "rank %d has a world size of %d, but the coordinator expects %d replicas (--nodes), and "
        "starts when it has those",
        Raw(greeting.replica), greeting.world_size, nodes)});
  }

  ReplicaRecord* before = roster_.Find(greeting.replica);
  const bool first_of_rank = before == nullptr;
  const bool restarted = first_of_rank || before->incarnation != greeting.incarnation;
  if (before != nullptr) {
    Detach(*before);
    Seat* seat = restarted && history_ ? history_->SeatOf(greeting.replica, *before) : nullptr;
    if (seat != nullptr && !seat->left_in_order) {
      // Not marked dead: cut off on another host, the old process may still be running.
      seat->last_vouched = before->last_vouched;
      guard_.NoteOtherCause();
      Break(absl::StrFormat("rank %d was restarted", Raw(greeting.replica)));
    }
  }

  ReplicaRecord& process = roster_.Admit(now_, greeting);
  process.connection = from;
  process.last_quorum = greeting.last_quorum;
  process.last_heard = now_;
  process.silent = false;
  connections_[from] = greeting.replica;
  if (Holds(greeting.replica, process)) holders_.Include(greeting.replica);
  if (!history_ && connections_.size() == 1) RecheckInquiries();
  if (restarted)
    effects_.events.emplace_back(
        event::Connected{greeting.replica, greeting.launch, greeting.name, greeting.host});
  Send(process,
       Welcome{process.admission, options_.heartbeat_timeout, options_.rollback_after / 2});
  if (process.draining) Send(process, Dismissal{});

  if (!history_complete_) {
    if (first_of_rank) ++reported_;
    LearnHistory(greeting, process);
  } else {
    CatchUp(process);
  }
}

// Repeats what a member may have missed while it, or the coordinator, was away.
void QuorumMachine::CatchUp(const ReplicaRecord& process) {
  if (!process.last_quorum || process.join) return;
  const QuorumId id = process.last_quorum->id;
  if (process.last_quorum != history_->header) {
    Send(process, Abort{id, "a later quorum has formed"});
  } else if (round_.broken) {
    Send(process, Abort{id, *round_.broken});
  } else if (round_.change_wanted) {
    Send(process, ChangeWanted{id});
  }
}

absl::Status QuorumMachine::CheckAdmissible(const Greeting& greeting) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  MUSTER_RETURN_IF_ERROR(CheckSettings(greeting));
  MUSTER_RETURN_IF_ERROR(CheckNoOutsider(greeting));
  MUSTER_RETURN_IF_ERROR(roster_.CheckNotReplaced(greeting));
  const ReplicaRecord* current = roster_.Find(greeting.replica);
  if (current == nullptr || current->incarnation == greeting.incarnation || !history_ || ended()) {
    return absl::OkStatus();
  }
  // Letting the newcomer in would end the process that it replaces, which may only be frozen.
  const Seat* seat = history_->SeatOf(greeting.replica, *current);
  if (seat == nullptr || seat->dead || now_ - current->last_vouched >= options_.rollback_after) {
    return absl::OkStatus();
  }
  const auto holders = FindHolders();
  if (holders && *holders != std::pair(greeting.replica, greeting.replica)) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "an earlier process of rank %d may hold the only copy of the state, and is not known to have "
      "exited. Give each worker its own MUSTER_RANK; or, if it is dead, start a new job or use "
      "--rollback-after",
      Raw(greeting.replica)));
}

absl::Status QuorumMachine::CheckSettings(const Greeting& greeting) const {
  MUSTER_RETURN_IF_ERROR(CheckLeader(greeting.replica, greeting.ranks_per_replica));
  if (greeting.world_size % greeting.ranks_per_replica != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has a world size of %d, which does not make whole replicas of %d ranks",
        Raw(greeting.replica), greeting.world_size, greeting.ranks_per_replica));
  }
  if (options_.max_replicas > 0 && greeting.revision < 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "rank %d runs a release of Muster that knows no spares, and would take a wrong share of "
        "the work; upgrade it, or drop --max-replicas and --fixed-size",
        Raw(greeting.replica)));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckNoOutsider(const Greeting& greeting) const {
  if (!options_.shrink_only || greeting.last_quorum || finished()) return absl::OkStatus();
  const ReplicaRecord* current = roster_.Find(greeting.replica);
  const bool taken = current != nullptr && current->has_served;
  // While the history is being learned, even an outsider's report is needed for a vacant rank.
  const bool admitted = taken ? current->incarnation == greeting.incarnation : !history_complete_;
  return admitted ? absl::OkStatus() : ShutOut(greeting.replica);
}

absl::Status QuorumMachine::ShutOut(ReplicaId replica) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "a new process cannot join as rank %d: the job has started, and runs with --shrink-only",
      Raw(replica)));
}

// Those that were let in before it was known who the job's members are.
void QuorumMachine::DismissOutsiders() {
  if (!options_.shrink_only) return;
  for (auto& [replica, process] : roster_.processes()) {
    if (process.has_served || !process.monitored()) continue;
    Refuse(process, ShutOut(replica));
    process.presence = Presence::kGone;
  }
}

// With no record of its own, the coordinator pieces the last quorum together from what the replicas
// remember, and trusts the result only when every expected one has been heard.
void QuorumMachine::LearnHistory(const Greeting& greeting, const ReplicaRecord& process) {
  if (greeting.last_quorum && (!history_ || greeting.last_quorum->id > history_->header.id)) {
    history_ = History{.header = *greeting.last_quorum};
    round_ = {};
    newest_step_ = history_->header.base.step;
    total_steps_ = history_->header.total_steps;
    KeepEarliest(stop_step_, history_->header.stop_step);
    for (auto& [replica, other] : roster_.processes()) {
      if (other.join) AcceptTotalSteps(replica, other, *other.join);
    }
  }
  if (!history_) return;
  if (greeting.last_quorum == history_->header &&
      history_->SeatOf(greeting.replica, process) == nullptr) {
    history_->seats[greeting.replica] = {process.incarnation, process.launch, process.admission};
  }

  if (reported_ < roster_.expected()) return;
  for (int i = 0; i < roster_.expected(); ++i) {
    if (roster_.Find(roster_.Expected(i)) == nullptr) return;
  }
  history_complete_ = true;
  DismissOutsiders();
  Persist();
  for (const auto& [replica, other] : roster_.processes()) CatchUp(other);
  // The last to report has not been a straggler until now.
  if (round_.first_join) round_.first_join = now_;
  next_sweep_ = now_;
}

// The first quorum fixes the job's length. Until then, those who are waiting do.
bool QuorumMachine::AcceptTotalSteps(ReplicaId replica, ReplicaRecord& process, const Join& join) {
  if (join.leaving || total_steps_ == join.total_steps) return true;
  if (!history_ && std::ranges::none_of(roster_.processes(), [](const auto& entry) {
        return entry.second.join && !entry.second.join->leaving;
      })) {
    total_steps_ = join.total_steps;
    return true;
  }
  const absl::Status error = absl::InvalidArgumentError(absl::StrFormat(
      "rank %d asks for %d steps, but the coordinator's job %s %d; %s", Raw(replica),
      join.total_steps, final_version_ ? "has finished after" : "runs for", *total_steps_,
      final_version_ ? "another job needs another coordinator and state directory"
                     : "give every replica the same number"));
  effects_.events.emplace_back(event::Misconfigured{std::string(error.message())});
  Refuse(process, error);
  return false;
}

}  // namespace muster
