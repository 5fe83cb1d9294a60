#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>

#include "base/ids.h"
#include "protocol/quorum/events.h"
#include "protocol/quorum/messages.h"
#include "protocol/quorum/options.h"

// What each node's agent, which is its `muster run`, and the coordinator say to each other. Both
// repeat how things stand rather than what has changed, so a lost message or a restart of the
// coordinator needs no repair.
namespace muster::agents {

inline constexpr int kMaxWorkers = 1024;  // Of one node.
inline constexpr int kMaxRanksPerReplica = 16384;

// The first message of each connection.
struct AgentRegistration {
  int node = -1;  // Negative leaves the choice to the coordinator.
  int nodes = 0;  // How many the job starts with. Zero if this node was not told.
  Incarnation incarnation = {};
  std::string name;
  std::string job_id;  // The launcher's, if the coordinator's address came from it too.
  int workers = 1;
  int ranks_per_replica = 1;
  bool restart_all = false;
  bool returning = false;   // It has been admitted before.
  bool in_process = false;  // It cannot fall silent. This does not travel.
};

enum class Stage : std::uint8_t { kReady, kRunning, kStopping, kDone, kGaveUp };

// How a node's ranks of a replica have ended: cleanly, or as the one of them at fault.
struct PartExit {
  int shard = 0;
  int status = 0;
  int signal = 0;
  std::string symptom;
  int stages = 0;
  int blame = 0;  // Of several nodes' failures, the one with the most is the cause.
  bool drilled = false;

  bool failed() const { return status != 0 || signal != 0 || !symptom.empty(); }
  bool operator==(const PartExit&) const = default;
};

// A node's part of a replica that spans several. The first node starts its ranks once all are
// ready, and the others start theirs when they hear of that.
struct ReplicaPart {
  enum class State : std::uint8_t { kIdle, kReady, kRunning };

  int start = 0;               // How often the replica has started. The rest is of the last time.
  State state = State::kIdle;  // kReady is for the next time.
  LaunchId launch = {};        // Shard 0's.
  std::string master;          // From the first node: what shard 0 may listen on.
  std::optional<PartExit> exit;

  bool operator==(const ReplicaPart&) const = default;
};

// The agent's whole state. Each is answered by a HeartbeatResponse.
struct AgentHeartbeat {
  std::uint64_t number = 0;
  int attempt = 0;  // While it is stopping: the next one.
  Stage stage = Stage::kReady;
  std::string reason;  // Why it is stopping, or gave up.
  std::string master;  // From node 0: what its rank 0 may listen on, as "host:port".
  ReplicaPart part;
};

// The process started as `launch`, and all its children, have exited. Safe to repeat.
struct ExitReport {
  ReplicaId replica = {};
  LaunchId launch = {};
  bool restarting = false;  // Another will take its place.
  bool vacates = false;     // It was stopped on purpose, and a successor may come later.
};

// It starts no more workers.
struct AgentLeave {
  bool vacates = false;
};

using AgentMessage = std::variant<AgentRegistration, AgentHeartbeat, ExitReport, AgentLeave>;

struct Admission {
  int node = 0;
  int nodes = 0;
  QuorumOptions rules;
  std::uint64_t run = 0;  // As in QuorumHeader.
};

// What all nodes are to do.
struct Plan {
  int attempt = 0;
  std::string reason;  // For the latest restart.
  bool go = false;     // Workers may start.
  std::string master;  // Empty if node 0 has not said.
  bool done = false;   // No node has a worker left to run.
  absl::Status failure;
  std::string waiting;  // For the nodes that the job needs to start.
  bool clean = false;   // It is done, and every node's workers have ended cleanly.

  bool operator==(const Plan&) const = default;
};

// How all the nodes of a replica stand.
struct ReplicaPlan {
  int start = 0;  // The latest. The next six are of that one.
  LaunchId launch = {};
  std::string master;
  bool running = false;          // Some node's ranks have yet to end.
  bool first_succeeded = false;  // The first node's ranks have ended cleanly.
  std::optional<PartExit> failure;
  std::vector<int> lost;  // The nodes whose ranks neither run nor are known to have ended.

  bool ready = false;       // All nodes are, for the next start.
  std::vector<int> absent;  // The nodes that the next start lacks.
  std::string gave_up;      // The error with which one of those has gone.
  bool others_run = false;  // Another replica does. This is told only to a node that is ready.

  bool operator==(const ReplicaPlan&) const = default;
};

struct HeartbeatResponse {
  std::uint64_t number = 0;  // Of the last AgentHeartbeat that was heard.
  Plan plan;
  JobStatus job;  // Of this node's replicas.
  std::vector<ReplicaId> drained;
  ReplicaPlan replica;  // If this node's spans several.
};

// After AlreadyExists, a node may try again: the one that has its number may have died.
using AgentUpdate = std::variant<Admission, HeartbeatResponse, Event, Refusal>;

enum class NodeState : std::uint8_t { kPresent, kDraining, kLost, kLeft };

inline const char* NameOf(NodeState state) {
  return std::array{"present", "draining", "out of reach", "left"}[Raw(state)];
}

struct NodeStatus {
  int node = 0;
  std::string name;
  NodeState state = NodeState::kPresent;
  ReplicaId first_rank = {};
  int workers = 0;
  std::vector<ReplicaId> leaving;  // Drained, and not known to have exited.
};

// It is about all replicas that match any of these.
struct OperatorRequest {
  enum class Action : std::uint8_t { kDrain, kRestart, kStacks };

  std::vector<ReplicaId> ranks;  // Any rank of a replica stands for it.
  std::vector<int> nodes;
  std::vector<std::string> hosts;
  std::vector<std::string> names;
  bool force = false;
  Action action = Action::kDrain;
};

}  // namespace muster::agents
