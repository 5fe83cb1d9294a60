#pragma once

#include <array>
#include <cstdint>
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

// The agent's whole state. Each is answered by a HeartbeatResponse.
struct AgentHeartbeat {
  std::uint64_t number = 0;
  int attempt = 0;  // While it is stopping: the next one.
  Stage stage = Stage::kReady;
  std::string reason;  // Why it is stopping, or gave up.
  std::string master;  // From node 0: what its rank 0 may listen on, as "host:port".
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

struct HeartbeatResponse {
  std::uint64_t number = 0;  // Of the last AgentHeartbeat that was heard.
  Plan plan;
  JobStatus job;  // Of this node's ranks.
  std::vector<ReplicaId> drained;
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
