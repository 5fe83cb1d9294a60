#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/quorum/last_quorum.h"
#include "protocol/quorum/livelock_guard.h"
#include "protocol/quorum/options.h"
#include "protocol/quorum/replica_table.h"

// Rules 1, 5, 6 and 8 as a pure function: what the coordinator should do about the joins it holds.
namespace muster {

// How many quorums in a row may form only to pass the state on, before the job stops trying.
inline constexpr int kMaxTransferQuorums = 3;

struct DecisionInput {
  absl::Time now;
  absl::Time started;  // This run of the coordinator.
  const QuorumOptions& options;
  const ReplicaTable& replica_table;
  const std::optional<LastQuorum>& last_quorum;
  const LivelockGuard& guard;
  bool last_quorum_known = false;  // False while an unheard replica might know a later quorum.
  bool grace_over = false;         // Stragglers have had the join timeout.
  int transfer_quorums = 0;
  std::int64_t total_steps = 0;  // Or the step at which the program has stopped the job.
  absl::Duration waited;         // Since a member of the last quorum first joined.
};

// For the other members' hashes, before a job that is being stopped saves its state.
inline constexpr absl::Duration kTimeToCompare = absl::Seconds(1);

namespace decision {

struct Wait {
  enum class Cause : std::uint8_t {
    kNoJoin,
    kFirstQuorum,
    kReports,
    kStragglers,
    kHolders,
    kRestarts,
    kTooFew,
    kQuarantined,
  };
  Cause cause = Cause::kNoJoin;
  std::vector<ReplicaId> ranks;  // Who is waited for.
  bool needs_all = false;        // No other replica's join can end the wait.
};

struct Form {
  Version base;
  std::vector<ReplicaId> members;
  bool rollback = false;
  bool transfer_only = false;
};

struct Finalize {
  Version version;
  std::optional<std::uint64_t> hash;
};

// Every member has left its loop after so many steps.
struct Stop {
  std::int64_t step = 0;
};

struct Ask {
  std::vector<ReplicaId> replicas;
  Request::Kind kind = Request::Kind::kReport;
  Version version;
};

// The states of `version` differ, and these are not the majority's.
struct DiscardStates {
  std::vector<ReplicaId> replicas;
  Version version;
  bool tie = false;
};

struct Release {
  std::vector<std::pair<ReplicaId, Released>> answers;
};

struct Fail {
  absl::Status error;
};

}  // namespace decision

using Decision =
    std::variant<decision::Wait, decision::Form, decision::Finalize, decision::Release,
                 decision::Fail, decision::Stop, decision::Ask, decision::DiscardStates>;

Decision Decide(const DecisionInput& job);

std::string Describe(const decision::Wait& wait, const DecisionInput& job);

}  // namespace muster
