#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/quorum/messages.h"
#include "protocol/quorum/replica_table.h"

namespace muster {

// All that must outlive a restart of the coordinator.
struct DurableState {
  struct Member {
    ReplicaId replica = {};
    Incarnation incarnation = {};
    LaunchId launch = {};
    std::uint64_t admission = 0;
    bool dead = false;

    bool operator==(const Member&) const = default;
  };
  int expected_replicas = 0;
  std::optional<QuorumHeader> quorum;
  std::vector<Member> members;
  std::optional<Version> final_version;
  absl::Status failure;
  int ranks_per_replica = 1;
  std::optional<std::uint64_t> final_hash;

  int stage = 0;
  std::vector<DurableState> later_stages;  // In that of stage 0.

  bool operator==(const DurableState&) const = default;
};

// What a member has said of the state that it brought back from a quorum.
struct StateReport {
  Version version;
  std::optional<std::uint64_t> hash;
  bool suspect = false;
};

// A member of the last quorum. It outlasts the member's process, which a restart may replace.
struct QuorumMember {
  Incarnation incarnation = {};
  LaunchId launch = {};
  std::uint64_t admission = 0;
  bool dead = false;                  // An exit was confirmed, or the member gave up its state.
  bool has_state = false;             // As far as the coordinator has heard.
  bool committed = false;             // It has reported a commit in this quorum.
  bool left_in_order = false;         // After a vote that ended the quorum for all.
  absl::Time lease_renewed_at;        // Kept here once a restart has taken over its rank.
  std::optional<StateReport> report;  // It counts even once the member has gone.
};

// The last quorum, from which every later state must descend.
struct LastQuorum {
  QuorumHeader header;
  absl::btree_map<ReplicaId, QuorumMember> members;
  // The newest version that a member has left with, which those that stay may be prepared for.
  std::optional<Version> left_with;
  absl::Time left_at = absl::InfinitePast();  // When a member last left.
  std::string difference;  // How the members' states were found to differ, if they were.
  bool difference_counted = false;

  // The member, if it is this very process.
  QuorumMember* MemberOf(ReplicaId replica, const ReplicaRecord& process);
  const QuorumMember* MemberOf(ReplicaId replica, const ReplicaRecord& process) const;

  // The base, or a version that this quorum committed.
  bool IsCurrent(const std::optional<Version>& version) const;

  // The current version that a member of this quorum brings, if any.
  std::optional<Version> BroughtBy(const Join& join) const;

  // A member that is alive and has the current state, as far as the coordinator knows.
  bool IsHolder(ReplicaId replica, const ReplicaRecord& process) const;
};

}  // namespace muster
