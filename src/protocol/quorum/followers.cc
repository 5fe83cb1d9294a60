// The part of QuorumMachine that knows of replicas of several ranks, and tells their followers
// where to find their leaders.

#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {

// The first quorum fixes the number of ranks per replica. Until then, those who are connected do.
absl::Status QuorumMachine::CheckLeader(ReplicaId leader, int ranks) const {
  if ((history_ || !connections_.empty()) && ranks != roster_.ranks_per_replica()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the replica of rank %d has a ranks_per_replica of %d, but the job's is %d; give every "
        "worker the same MUSTER_RANKS_PER_REPLICA",
        Raw(leader), ranks, roster_.ranks_per_replica()));
  }
  if (Raw(leader) % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("rank %d cannot lead a replica of %d ranks, as it is no multiple of that",
                        Raw(leader), ranks));
  }
  const int nodes = options_.expected_replicas;
  if (nodes % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the coordinator expects %d workers (--nodes), which do not make whole "
                        "replicas of %d ranks",
                        nodes, ranks));
  }
  if (nodes > 0 && nodes / ranks < options_.min_replicas) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--min-replicas is %d, but %d workers with %d ranks per replica make only %d",
        options_.min_replicas, nodes, ranks, nodes / ranks));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckInquiry(const Inquiry& inquiry) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  if (inquiry.ranks_per_replica == 1) {
    return absl::InvalidArgumentError("a replica of one rank has no followers");
  }
  return CheckLeader(inquiry.leader, inquiry.ranks_per_replica);
}

void QuorumMachine::Inquire(ConnectionId from, const Inquiry& inquiry) {
  absl::Status error = CheckInquiry(inquiry);
  // A leader that has been in a quorum takes no followers, and no other leader gets in.
  if (error.ok() && options_.shrink_only && history_complete_ && !finished()) {
    error = ShutOut(inquiry.leader);
  }
  if (!error.ok()) {
    TurnAway(from, error);
    return;
  }
  if (const std::optional<ConnectionId> surplus = inquiries_.Add(from, inquiry)) {
    TurnAway(*surplus,
             absl::UnavailableError(absl::StrFormat(
                 "too many followers are looking for rank %d; give each worker its own MUSTER_RANK",
                 Raw(inquiry.leader))));
    if (surplus == from) return;
  }
  if (const ReplicaRecord* leader = roster_.Find(inquiry.leader)) Introduce(from, *leader);
}

void QuorumMachine::Handle(ReplicaId /*replica*/, ReplicaRecord& process,
                           const Inquiry& /*inquiry*/) {
  Refuse(process, absl::InvalidArgumentError("an inquiry needs a connection of its own"));
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process,
                           const Whereabouts& whereabouts) {
  process.whereabouts = whereabouts.address;
  for (const ConnectionId follower : inquiries_.For(replica)) Introduce(follower, process);
}

void QuorumMachine::Introduce(ConnectionId follower, const ReplicaRecord& leader) {
  if (leader.whereabouts.empty() || leader.last_join_number != 0) return;
  effects_.send.emplace_back(
      follower, Leader{leader.whereabouts, leader.incarnation, options_.heartbeat_timeout});
}

void QuorumMachine::RecheckInquiries() {
  std::vector<std::pair<ConnectionId, absl::Status>> refused;
  for (const auto& [connection, inquiry] : inquiries_.all()) {
    if (absl::Status error = CheckInquiry(inquiry); !error.ok()) {
      refused.emplace_back(connection, std::move(error));
    }
  }
  for (const auto& [connection, error] : refused) TurnAway(connection, error);
}

}  // namespace muster
