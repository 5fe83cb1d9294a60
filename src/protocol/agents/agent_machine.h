#pragma once

#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "protocol/agents/job_shape.h"
#include "protocol/agents/messages.h"
#include "protocol/agents/replica_plan.h"
#include "protocol/quorum/job_machine.h"

namespace muster::agents {

// What the caller must do next, in the order of the fields.
struct Effects {
  bool fresh_start = false;  // Every process of the last attempt has gone.
  bool new_run = false;      // The exits so far were those of a run that formed no quorum.
  std::vector<std::pair<ConnectionId, AgentUpdate>> send;
  std::vector<ConnectionId> close;
  std::vector<Event> events;
  std::vector<ExitReport> exits;  // For the quorum machine.
};

// The coordinator's side of a job's agents: their numbers, when their workers start, and what each
// needs to hear of the job. It has no socket, thread or clock. Not thread-safe.
class AgentMachine {
 public:
  // `job` must outlive it. `in_first_agent`: it runs in the `muster run` of node 0.
  AgentMachine(const QuorumOptions& rules, const JobMachine& job, bool in_first_agent = false)
      : rules_(rules), job_(job), in_first_agent_(in_first_agent) {}

  [[nodiscard]] Effects Receive(absl::Time now, ConnectionId from, const AgentMessage& message);
  void Disconnected(absl::Time now, ConnectionId connection);
  [[nodiscard]] Effects Tick(absl::Time now);  // Several times in each heartbeat timeout.

  // Passes the events on, each to the nodes that it concerns.
  [[nodiscard]] Effects ForwardEvents(const std::vector<Event>& events);

  // Has those of `nodes` that have a part in these replicas, which ascend, restart them no more. A
  // replica's other nodes wait for successors.
  [[nodiscard]] Effects Drain(const std::vector<ReplicaId>& replicas,
                              const absl::btree_set<int>& nodes);

  bool IsDrained(ReplicaId replica) const;  // And its process may still be running.
  bool restarts_all() const { return shape_ && shape_->restart_all; }
  int ranks_per_replica() const { return shape_ ? shape_->ranks_per_replica : 0; }  // If known.
  std::string waiting() const;
  std::vector<NodeStatus> status() const;

  // The nodes that are present, or that the job starts with and that have not come yet.
  std::vector<int> Dependents(bool or_expected) const;

 private:
  struct Agent {
    AgentRegistration registration;
    std::optional<ConnectionId> connection;
    NodeState state = NodeState::kPresent;  // Never kDraining, which only status() works out.
    absl::Time lost_at;                     // Unless it is heard from.
    std::optional<AgentHeartbeat> heartbeat;
    absl::btree_set<ReplicaId> drained;
    bool done = false;                   // Its workers have all ended cleanly.
    absl::btree_set<ReplicaId> retired;  // It starts these no more.
    KnownPart known;                     // It outlasts the connection.
  };

  void Admit(absl::Time now, ConnectionId from, AgentRegistration registration);
  void ForgetEndedRun(const AgentRegistration& registration);
  bool AllHaveLeft() const;
  std::vector<int> Absent() const;
  void ReportExits(int node, const Agent& agent, bool restarting, bool vacates);
  absl::Status CheckShape(AgentRegistration& registration) const;
  int ChooseNode(const JobShape& shape) const;
  std::optional<int> FindMissedNode() const;
  void Handle(int node, Agent& agent, const AgentRegistration& registration);
  void Handle(int node, Agent& agent, const AgentHeartbeat& heartbeat);
  void Handle(int node, Agent& agent, const ExitReport& report);
  void Handle(int node, Agent& agent, const AgentLeave& leave);
  void Depart(int node, Agent& agent, NodeState state);
  void Detach(Agent& agent);
  void Restart(int attempt, const std::string& reason);
  void Replan();
  void ReplanAttempt();
  void ReplanEnd();
  void ReplanReplica(int node);
  bool OtherReplicasRun(int node) const;
  void SendHeartbeatResponse(int node, const Agent& agent);
  Effects End();
  ReplicaId FirstRank(int node) const { return ReplicaId{node * shape_->workers}; }
  JobShape layout() const { return {shape_->workers, shape_->ranks_per_replica}; }
  // The known agents that have a part in the replica with this rank.
  auto AgentsOf(ReplicaId rank) const {
    const int first = layout().FirstNode(rank);
    return std::ranges::subrange(agents_.lower_bound(first),
                                 agents_.lower_bound(first + layout().nodes_per_replica()));
  }
  std::optional<Event> ShareOf(const Event& event, int node) const;

  const QuorumOptions rules_;
  const JobMachine& job_;
  const bool in_first_agent_;
  std::optional<AgentRegistration> shape_;  // The first node's, which the others must match.
  absl::btree_map<int, Agent> agents_;
  absl::btree_map<ConnectionId, int> connections_;
  Plan plan_;
  Plan announced_;
  absl::btree_map<int, ReplicaPlan> replica_plans_;  // By each replica's first node.
  absl::btree_set<int> replanned_;                   // Those of them that are yet to be sent.
  std::uint64_t exits_heard_ = 0;
  QuorumId committed_ = {};  // The last quorum whose first commit was passed on.
  FailureDetector detector_{rules_.heartbeat_timeout};
  Effects effects_;
};

// "host 3" or "hosts 0-2, 5", from ascending numbers.
std::string HumanHosts(const std::vector<int>& nodes);

// "waiting for host 3, to start the replica of ranks 2-3".
std::string WaitOfReplica(ReplicaId replica, int ranks, const ReplicaPlan& plan);

}  // namespace muster::agents
