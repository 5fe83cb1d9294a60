// Which processes the QuorumMachine lets in, and how the ranks of a replica find each other.

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {

void QuorumMachine::Register(ConnectionId from, const RegisterRequest& registration) {
  if (const absl::Status error = CheckAdmissible(registration); !error.ok()) {
    // One that was released while it was leaving may have missed that.
    const ReplicaRecord* known =
        replica_table_.Find(registration.replica, registration.incarnation);
    if (known != nullptr && known->presence == Presence::kGone) {
      effects_.send.emplace_back(from, known->released.value_or(Released{}));
    }
    if (absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error)) {
      effects_.events.emplace_back(event::Misconfigured{std::string(error.message())});
    }
    RefuseConnection(from, error);
    return;
  }

  const int expected = options_.expected_replicas;
  if (Raw(registration.replica) < expected && registration.world_size != expected &&
      !std::exchange(world_size_questioned_, true)) {
    effects_.events.emplace_back(event::Misconfigured{absl::StrFormat(
        "rank %d has a world size of %d, but the coordinator expects %d replicas (--nodes), and "
        "starts when it has those",
        Raw(registration.replica), registration.world_size, expected)});
  }

  ReplicaRecord* before = replica_table_.Find(registration.replica);
  const bool first_of_rank = before == nullptr;
  const bool restarted = first_of_rank || before->incarnation != registration.incarnation;
  if (before != nullptr) {
    Detach(*before);
    if (restarted) learners_.NoteDeath(registration.replica);
    QuorumMember* member =
        restarted && last_quorum_ ? last_quorum_->MemberOf(registration.replica, *before) : nullptr;
    if (member != nullptr && !member->left_in_order) {
      // Not marked dead: cut off on another node, the old process may still be running.
      member->lease_renewed_at = before->lease_renewed_at;
      guard_.NoteOtherCause();
      Break(absl::StrFormat("rank %d was restarted", Raw(registration.replica)));
    }
  }

  ReplicaRecord& process = replica_table_.Admit(now_, registration);
  process.connection = from;
  process.last_quorum = registration.last_quorum;
  process.last_heard = now_;
  process.silent = false;
  connections_[from] = registration.replica;
  if (Holds(registration.replica, process)) holders_.Include(registration.replica);
  if (!last_quorum_ && connections_.size() == 1) RecheckLookups();
  if (restarted)
    effects_.events.emplace_back(event::Connected{registration.replica, registration.launch,
                                                  registration.name, registration.host});
  Send(process, RegisterResponse{process.admission, options_.heartbeat_timeout,
                                 options_.rollback_after / 2});
  if (process.draining) Send(process, DrainNotice{});

  if (!last_quorum_known_) {
    if (first_of_rank) ++reported_;
    LearnLastQuorum(registration, process);
  } else {
    CatchUp(registration.replica, process);
  }
}

// Repeats what a member may have missed while it, or the coordinator, was away.
void QuorumMachine::CatchUp(ReplicaId replica, const ReplicaRecord& process) {
  if (!process.last_quorum || process.join) return;
  const QuorumId id = process.last_quorum->id;
  if (process.last_quorum != last_quorum_->header) {
    Send(process, Abort{id, "a later quorum has formed"});
  } else if (round_.broken) {
    Send(process, Abort{id, *round_.broken});
  } else if (round_.change_wanted) {
    Send(process, ChangeWanted{id});
  } else if (!learners_.empty()) {
    Send(process, learners_.FeedsOf(replica, id));
  }
}

absl::Status QuorumMachine::CheckAdmissible(const RegisterRequest& registration) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  MUSTER_RETURN_IF_ERROR(CheckSettings(registration));
  MUSTER_RETURN_IF_ERROR(CheckNoOutsider(registration));
  MUSTER_RETURN_IF_ERROR(replica_table_.CheckNotReplaced(registration));
  const ReplicaRecord* current = replica_table_.Find(registration.replica);
  if (current == nullptr || current->incarnation == registration.incarnation || !last_quorum_ ||
      ended()) {
    return absl::OkStatus();
  }
  // Letting the newcomer in would end the process that it replaces, which may only be frozen.
  const QuorumMember* member = last_quorum_->MemberOf(registration.replica, *current);
  if (member == nullptr || member->dead ||
      now_ - current->lease_renewed_at >= options_.rollback_after) {
    return absl::OkStatus();
  }
  const auto holders = FindHolders();
  if (holders && *holders != std::pair(registration.replica, registration.replica))
    return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "an earlier process of rank %d may hold the only copy of the state, and is not known to have "
      "exited. Give each worker its own MUSTER_RANK; or, if it is dead, start a new job or use "
      "--rollback-after",
      Raw(registration.replica)));
}

absl::Status QuorumMachine::CheckSettings(const RegisterRequest& registration) const {
  MUSTER_RETURN_IF_ERROR(CheckFirstRank(registration.replica, registration.ranks_per_replica));
  if (registration.world_size % registration.ranks_per_replica != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has a world size of %d, which does not make whole replicas of %d ranks",
        Raw(registration.replica), registration.world_size, registration.ranks_per_replica));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckNoOutsider(const RegisterRequest& registration) const {
  if (!options_.shrink_only || registration.last_quorum || finished()) return absl::OkStatus();
  const ReplicaRecord* current = replica_table_.Find(registration.replica);
  const bool taken = current != nullptr && current->has_served;
  // While the last quorum is being learned, even an outsider's report is needed for a vacant rank.
  const bool admitted =
      taken ? current->incarnation == registration.incarnation : !last_quorum_known_;
  return admitted ? absl::OkStatus() : OutsiderError(registration.replica);
}

absl::Status QuorumMachine::OutsiderError(ReplicaId replica) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "a new process cannot join as rank %d: the job has started, and runs with --shrink-only",
      Raw(replica)));
}

// Those that were let in before it was known who the job's members are.
void QuorumMachine::RefuseOutsiders() {
  if (!options_.shrink_only) return;
  for (auto& [replica, process] : replica_table_.processes()) {
    if (process.has_served || !process.monitored()) continue;
    Refuse(process, OutsiderError(replica));
    process.presence = Presence::kGone;
  }
}

// With no record of its own, the coordinator pieces the last quorum together from what the replicas
// remember, and trusts the result only when every expected one has been heard.
void QuorumMachine::LearnLastQuorum(const RegisterRequest& registration,
                                    const ReplicaRecord& process) {
  if (registration.last_quorum &&
      (!last_quorum_ || registration.last_quorum->id > last_quorum_->header.id)) {
    last_quorum_ = LastQuorum{.header = *registration.last_quorum};
    round_ = {};
    newest_step_ = last_quorum_->header.base.step;
    total_steps_ = last_quorum_->header.total_steps;
    KeepEarliest(stop_step_, last_quorum_->header.stop_step);
    for (auto& [replica, other] : replica_table_.processes()) {
      if (other.join) AcceptTotalSteps(replica, other, *other.join);
    }
  }
  if (!last_quorum_) return;
  if (registration.last_quorum == last_quorum_->header &&
      last_quorum_->MemberOf(registration.replica, process) == nullptr) {
    last_quorum_->members[registration.replica] = {process.incarnation, process.launch,
                                                   process.admission};
  }

  if (reported_ < replica_table_.expected()) return;
  for (int i = 0; i < replica_table_.expected(); ++i) {
    if (replica_table_.Find(replica_table_.Expected(i)) == nullptr) return;
  }
  last_quorum_known_ = true;
  RefuseOutsiders();
  Persist();
  for (const auto& [replica, other] : replica_table_.processes()) CatchUp(replica, other);
  // The last to report has not been a straggler until now.
  if (round_.first_join) round_.first_join = now_;
  next_sweep_ = now_;
}

// The first quorum fixes the job's length. Until then, those who are waiting do.
bool QuorumMachine::AcceptTotalSteps(ReplicaId replica, ReplicaRecord& process, const Join& join) {
  if (join.leaving || total_steps_ == join.total_steps) return true;
  if (!last_quorum_ && std::ranges::none_of(replica_table_.processes(), [](const auto& entry) {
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

// The first quorum fixes the number of ranks per replica. Until then, those who are connected do.
absl::Status QuorumMachine::CheckFirstRank(ReplicaId first_rank, int ranks) const {
  if ((last_quorum_ || !connections_.empty()) && ranks != replica_table_.ranks_per_replica()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the replica of rank %d has a ranks_per_replica of %d, but the job's is %d; give every "
        "worker the same MUSTER_RANKS_PER_REPLICA",
        Raw(first_rank), ranks, replica_table_.ranks_per_replica()));
  }
  if (Raw(first_rank) % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("rank %d cannot lead a replica of %d ranks, as it is no multiple of that",
                        Raw(first_rank), ranks));
  }
  const int expected = options_.expected_replicas;
  if (expected % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the coordinator expects %d workers (--nodes), which do not make whole "
                        "replicas of %d ranks",
                        expected, ranks));
  }
  if (expected > 0 && expected / ranks < options_.min_replicas) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--min-replicas is %d, but %d workers with %d ranks per replica make only %d",
        options_.min_replicas, expected, ranks, expected / ranks));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckLookup(const LookupRequest& lookup) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  if (lookup.ranks_per_replica == 1) {
    return absl::InvalidArgumentError("a replica of one rank has no other shards");
  }
  return CheckFirstRank(lookup.first_rank, lookup.ranks_per_replica);
}

void QuorumMachine::HandleLookup(ConnectionId from, const LookupRequest& lookup) {
  absl::Status error = CheckLookup(lookup);
  // A first shard that has been in a quorum admits no more shards, and no new replica gets in.
  if (error.ok() && options_.shrink_only && last_quorum_known_ && !finished()) {
    error = OutsiderError(lookup.first_rank);
  }
  if (!error.ok()) {
    RefuseConnection(from, error);
    return;
  }
  if (const std::optional<ConnectionId> surplus = lookups_.Add(from, lookup)) {
    RefuseConnection(
        *surplus,
        absl::UnavailableError(absl::StrFormat(
            "too many shards are looking for rank %d; give each worker its own MUSTER_RANK",
            Raw(lookup.first_rank))));
    if (surplus == from) return;
  }
  if (const ReplicaRecord* first_shard = replica_table_.Find(lookup.first_rank))
    AnswerLookup(from, *first_shard);
}

void QuorumMachine::Handle(ReplicaId /*replica*/, ReplicaRecord& process,
                           const LookupRequest& /*lookup*/) {
  Refuse(process, absl::InvalidArgumentError("a lookup needs a connection of its own"));
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process,
                           const FirstShardAddress& first_shard_address) {
  process.first_shard_address = first_shard_address.address;
  for (const ConnectionId asker : lookups_.For(replica)) AnswerLookup(asker, process);
}

void QuorumMachine::AnswerLookup(ConnectionId asker, const ReplicaRecord& first_shard) {
  if (first_shard.first_shard_address.empty() || first_shard.last_join_number != 0) return;
  effects_.send.emplace_back(
      asker, LookupResponse{first_shard.first_shard_address, first_shard.incarnation,
                            options_.heartbeat_timeout});
}

void QuorumMachine::RecheckLookups() {
  std::vector<std::pair<ConnectionId, absl::Status>> refused;
  for (const auto& [connection, lookup] : lookups_.all()) {
    if (absl::Status error = CheckLookup(lookup); !error.ok()) {
      refused.emplace_back(connection, std::move(error));
    }
  }
  for (const auto& [connection, error] : refused) RefuseConnection(connection, error);
}

}  // namespace muster
