#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "protocol/quorum/shares.h"

// What the coordinator reports to logs, supervisors and `muster status`.
namespace muster {
// A member's failure as the coordinator saw it, and the phases of its return so far.
struct Recovery {
  enum Phase : std::uint8_t { kDetection, kRestart, kQuorum, kTransfer, kFirstCommit };
  static constexpr std::array kPhaseNames = {"detection", "restart", "quorum", "transfer",
                                             "first_commit"};

  ReplicaId replica = {};
  std::string cause;
  absl::Time began;
  std::array<std::optional<absl::Duration>, kPhaseNames.size()> phases;
  std::optional<absl::Duration> survivors_resumed;  // From `began`.
  std::uint64_t bytes = 0;
  std::vector<ReplicaId> sources;

  bool done() const { return phases[kFirstCommit].has_value(); }
};

namespace event {

// A new incarnation has made contact.
struct Connected {
  ReplicaId replica;
  LaunchId launch;
  std::string name;
  std::string host;
};

// The coordinator has given up on a replica that is silent or stalled, and the job can go on
// without it. A supervisor should kill and restart it.
struct Evicted {
  ReplicaId replica;
  LaunchId launch;
  std::string reason;  // "sent no heartbeat for 5s"
  absl::Duration unnoticed_for;
};

// A quorum ended by a failure, as opposed to an orderly change.
struct QuorumBroken {
  QuorumId quorum;
  std::string reason;
};

struct QuorumFormed {
  QuorumId quorum;
  std::int64_t step = 0;
  std::vector<ReplicaId> members;
  std::vector<ReplicaId> healing;  // The members that must fetch the state.
  std::vector<ReplicaId> spares;   // The members that get no share of the work.
  int stage = 0;
  bool fresh = false;  // Its state is the program's initial one, or a checkpoint's.
};

struct Healed {
  ReplicaId replica;
  std::uint64_t bytes = 0;
  std::vector<ReplicaId> sources;
  absl::Duration duration;
  std::uint64_t skipped_bytes = 0;  // Those of `bytes` that did not travel, as their hash matched.
};

// A replica asked to leave, and was released.
struct Left {
  ReplicaId replica;
  LaunchId launch;
  bool last_holder = false;  // The job's newest state went with it.
};

// A member's first commit in a quorum. Each member reports one, at once.
struct Committed {
  ReplicaId replica;
  LaunchId launch;
  QuorumId quorum;
  std::int64_t step = 0;  // Steps committed so far.
};

// One end of a link that keeps failing sits out for a while.
struct Quarantined {
  ReplicaId replica;
  ReplicaId peer;
  absl::Duration duration;
};

// Every holder of the newest state is gone, and the job goes on from an older one.
struct RolledBack {
  std::int64_t from_step = 0;  // The last that was reported.
  std::int64_t to_step = 0;
};

// The members' states differ, and these give theirs up.
struct Diverged {
  std::vector<ReplicaId> replicas;
  std::int64_t step = 0;
  std::string reason;
  bool tie = false;  // No state had a majority.
};

// No quorum has formed for a while. Sent again only when the reason changes.
struct Waiting {
  std::string reason;  // "waiting for rank 2 to start"
};

// A replica's settings disagree with the job's.
struct Misconfigured {
  std::string problem;
};

struct Finished {
  std::int64_t step = 0;
  int stage = 0;
};

struct Failed {
  absl::Status error;
};

// An operator has asked these to leave.
struct Draining {
  std::vector<ReplicaId> replicas;
};

// A node's `muster run` has come or gone.
struct NodeChanged {
  enum class Kind : std::uint8_t { kJoined, kLeft, kLost };
  int node = 0;
  std::string name;
  Kind kind = Kind::kJoined;
};

// Under `--restart all`: every worker is to be stopped and started again.
struct Restarting {
  int attempt = 0;  // How many restarts that makes.
  std::string reason;
};

// A member that failed has committed a step again.
struct Recovered {
  Recovery recovery;
};

// The members wait while a newcomer heals, as it could not follow them.
struct Pausing {
  ReplicaId replica;
  std::string reason;
};

// A member has stayed slower than the median one, or is no longer so.
struct Straggling {
  ReplicaId replica;
  std::int64_t percent = 0;  // Its time for the same work, of the median member's.
  bool gets_fewer = false;   // Micro-batches.
};

// An operator wants a supervisor to start a replica anew.
struct RestartAsked {
  ReplicaId replica;
  LaunchId launch;
};

}  // namespace event

using Event =
    std::variant<event::Connected, event::Evicted, event::QuorumBroken, event::QuorumFormed,
                 event::Healed, event::Committed, event::Quarantined, event::RolledBack,
                 event::Waiting, event::Misconfigured, event::Finished, event::Failed, event::Left,
                 event::Draining, event::NodeChanged, event::Restarting, event::Recovered,
                 event::Diverged, event::Pausing, event::Straggling, event::RestartAsked>;

// One line for a log.
std::string Describe(const Event& event);

const char* NameOf(const Event& event);  // "quorum_formed"
bool IsTrouble(const Event& event);      // It is worth a warning.

enum class Activity : std::uint8_t {
  kNotJoined,
  kWaiting,
  kFollowing,
  kHealing,
  kTraining,
  kSpare,
  kSaving,
  kStuck,
  kStalled,
  kSilent,
  kDisconnected,
  kFinished,
  kGone
};
const char* NameOf(Activity activity);  // "waiting for a quorum"

struct ReplicaStatus {
  ReplicaId replica = {};
  LaunchId launch = {};
  Activity activity = Activity::kNotJoined;
  std::int64_t step = 0;
  bool connected = false;
  bool in_quorum = false;
  bool holds_state = false;     // It is responsive, and has the job's current state.
  bool ended_normally = false;  // It was told that its state is the final one.
  bool spare = false;
  std::string name;
  std::string host;
  bool committed = false;  // In the present quorum.
  bool evicted = false;
  bool draining = false;
  absl::Duration own_time;        // Of a step, in the program's own code.
  absl::Duration in_program_for;  // Without a call to Muster, as of its last heartbeat.
  absl::Duration heard_ago;
  std::int64_t cost = Shares::kUsualCost;
  std::string stack;  // If one was asked for lately, and has come.
};

struct JobStatus {
  QuorumId quorum = {};
  std::int64_t step = 0;         // The newest that a member has reported.
  std::int64_t total_steps = 0;  // Zero until a replica has joined.
  bool finished = false;
  absl::Status failure;
  std::string waiting;                  // Why no quorum forms; empty while one is running.
  std::vector<ReplicaStatus> replicas;  // Those that have made contact, ascending.
  int ranks_per_replica = 1;

  // Where `replicas` are only one node's: whether a lower or a higher rank has the state too.
  bool held_below = false;
  bool held_above = false;
  std::optional<std::int64_t> checkpoint_step;  // The newest.
  absl::Duration checkpoint_age;
  int stage = 0;  // All the above are of this one.
};

}  // namespace muster
