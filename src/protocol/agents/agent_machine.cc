#include "protocol/agents/agent_machine.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/limits.h"
#include "base/text.h"
#include "base/variants.h"

namespace muster::agents {
namespace {

using Change = event::NodeChanged::Kind;

// For a node whose stream has dropped to dial again.
constexpr absl::Duration kTimeToReturn = absl::Seconds(2);
constexpr std::size_t kMostWaitsShown = 8;

std::string FlagsOf(const AgentRegistration& registration) {
  return absl::StrFormat("-n %d --ranks-per-replica %d --restart %s", registration.workers,
                         registration.ranks_per_replica,
                         registration.restart_all ? "all" : "failed");
}

std::string WaitingFor(const std::vector<int>& nodes) {
  return absl::StrFormat("waiting for %s to start", HumanHosts(nodes));
}

bool IsActive(const ReplicaPlan& replica) { return replica.running || replica.ready; }

// The one replica that an event is about, if no other node needs it.
std::optional<ReplicaId> SubjectOf(const Event& event) {
  if (IsOneOf<event::Quarantined>(event)) return std::nullopt;
  return std::visit(
      [](const auto& which) -> std::optional<ReplicaId> {
        if constexpr (requires { which.replica; }) return which.replica;
        return std::nullopt;
      },
      event);
}

}  // namespace

std::string HumanHosts(const std::vector<int>& nodes) {
  std::vector<ReplicaId> numbers;
  numbers.reserve(nodes.size());
  for (const int node : nodes) numbers.push_back(ReplicaId{node});
  return HumanRanks(numbers).replace(0, 4, "host");
}

std::string WaitOfReplica(ReplicaId replica, int ranks, const ReplicaPlan& plan) {
  return absl::StrFormat("waiting for %s, to start the replica of ranks %d-%d",
                         HumanHosts(plan.absent), Raw(replica), Raw(replica) + ranks - 1);
}

Effects AgentMachine::Receive(absl::Time now, ConnectionId from, const AgentMessage& message) {
  if (const auto known = connections_.find(from); known != connections_.end()) {
    const int node = known->second;
    Agent& agent = agents_.at(node);
    agent.lost_at = detector_.Deadline(now);
    std::visit([&](const auto& content) { Handle(node, agent, content); }, message);
  } else if (const auto* registration = std::get_if<AgentRegistration>(&message)) {
    Admit(now, from, *registration);
  } else {
    effects_.close.push_back(from);
  }
  return End();
}

void AgentMachine::Disconnected(absl::Time now, ConnectionId connection) {
  const auto known = connections_.extract(connection);
  if (!known) return;
  Agent& agent = agents_.at(known.mapped());
  agent.connection.reset();
  agent.lost_at = std::min(agent.lost_at, now + kTimeToReturn);
}

Effects AgentMachine::Tick(absl::Time now) {
  const bool paused = detector_.NoteRunning(now) > absl::ZeroDuration();
  for (auto& [node, agent] : agents_) {
    if (agent.state != NodeState::kPresent || agent.registration.in_process) continue;
    if (paused) agent.lost_at = detector_.Deadline(now);
    if (now >= agent.lost_at) Depart(node, agent, NodeState::kLost);
  }
  if (shape_ && !plan_.go) Replan();
  if (plan_.go && !restarts_all()) {
    const std::vector<int> absent = job_.started() ? std::vector<int>() : Absent();
    plan_.waiting = absent.empty() ? "" : WaitingFor(absent);
  }
  return End();
}

void AgentMachine::Admit(absl::Time now, ConnectionId from, AgentRegistration registration) {
  ForgetEndedRun(registration);
  absl::Status error = CheckShape(registration);
  const auto holder = agents_.find(registration.node);
  const bool replaces = holder != agents_.end() &&
                        holder->second.registration.incarnation != registration.incarnation;
  if (error.ok() && replaces && holder->second.connection) {
    error = {registration.returning ? absl::StatusCode::kAborted : absl::StatusCode::kAlreadyExists,
             absl::StrFormat("%s is host %d of this job; give each host its own --node-rank, and "
                             "each job its own --coordinator",
                             Quoted(holder->second.registration.name), registration.node)};
  }
  if (!error.ok()) {
    effects_.send.emplace_back(from, Refusal{error});
    effects_.close.push_back(from);
    return;
  }
  if (!shape_) shape_ = registration;
  const bool is_news =
      holder == agents_.end() || replaces || holder->second.state != NodeState::kPresent;
  Agent& agent = agents_[registration.node];
  if (replaces) {
    if (agent.state == NodeState::kPresent) Depart(registration.node, agent, NodeState::kLost);
    agent = {};
  }
  Detach(agent);
  agent.registration = registration;
  agent.connection = from;
  agent.state = NodeState::kPresent;
  agent.lost_at = detector_.Deadline(now);
  connections_[from] = registration.node;
  effects_.send.emplace_back(from, Admission{registration.node, shape_->nodes, rules_, job_.run()});
  if (is_news) {
    effects_.events.emplace_back(
        event::NodeChanged{registration.node, registration.name, Change::kJoined});
  }
}

// Those that the job starts with, and that have not come.
std::vector<int> AgentMachine::Absent() const {
  std::vector<int> nodes;
  for (int node = 0; shape_ && node < shape_->nodes; ++node) {
    if (!agents_.contains(node)) nodes.push_back(node);
  }
  return nodes;
}

bool AgentMachine::AllHaveLeft() const {
  return std::ranges::all_of(
      agents_, [](const auto& agent) { return agent.second.state == NodeState::kLeft; });
}

// A run that has left nothing to go on with must not bind the next one to its flags or its outcome.
void AgentMachine::ForgetEndedRun(const AgentRegistration& registration) {
  if (!shape_ || (job_.started() && !restarts_all())) return;
  // The coordinator of a `muster run` has no next run, and only stays to tell latecomers.
  const bool failed = !plan_.failure.ok() && !registration.returning && !in_first_agent_ &&
                      Dependents(false).empty();
  const bool latecomer = FlagsOf(registration) == FlagsOf(*shape_) && !Absent().empty() &&
                         !agents_.contains(registration.node);
  if (!failed && (latecomer || !AllHaveLeft())) return;
  effects_.new_run = !job_.started();
  agents_.clear();
  shape_.reset();
  plan_ = announced_ = {};
  replica_plans_.clear();
}

// Also fills in what the node has left open.
absl::Status AgentMachine::CheckShape(AgentRegistration& registration) const {
  if (shape_ && !registration.job_id.empty() && !shape_->job_id.empty() &&
      registration.job_id != shape_->job_id) {
    return absl::FailedPreconditionError(
        "that coordinator is another job's; give this job another port with --coordinator :PORT");
  }
  if (shape_ && FlagsOf(registration) != FlagsOf(*shape_)) {
    return absl::InvalidArgumentError(absl::StrFormat("this host has %s, but the job's have %s",
                                                      FlagsOf(registration), FlagsOf(*shape_)));
  }
  const int world =
      rules_.expected_replicas > 0 || job_.started() ? job_.replica_table().world_size() : 0;
  const int known = shape_ ? shape_->nodes : world / registration.workers;
  if (registration.nodes == 0) registration.nodes = known;
  if (registration.nodes == 0) {
    return absl::InvalidArgumentError(
        "the coordinator does not know how many hosts the job starts with; give --nnodes");
  }
  const JobShape shape = {registration.workers, registration.ranks_per_replica};
  if (registration.node < 0) registration.node = ChooseNode(shape);
  const std::int64_t processes = std::int64_t{registration.nodes} * registration.workers;
  // A node that is added may well count itself.
  const bool is_initial = !job_.started() && registration.node < known;
  if (is_initial && (registration.nodes != known || (world != 0 && processes != world))) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--nnodes %d with -n %d makes %d workers, but the coordinator's job starts with %d",
        registration.nodes, registration.workers, processes,
        world != 0 ? world : known * registration.workers));
  }
  if (!shape_ && registration.nodes % shape.nodes_per_replica() != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the job starts with %d hosts, which do not make whole replicas of %d hosts each",
        registration.nodes, shape.nodes_per_replica()));
  }
  const int past_own = shape.FirstNode(registration.node) + shape.nodes_per_replica();
  if (std::max<std::int64_t>(past_own, registration.nodes) * registration.workers > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat("a job has at most %d ranks", kMaxRanks));
  }
  if (registration.restart_all &&
      registration.node >= (shape_ ? shape_->nodes : registration.nodes)) {
    return absl::InvalidArgumentError(
        "with --restart all, no host can be added: the job has all of its --nnodes");
  }
  return absl::OkStatus();
}

// The number of a node that is out of reach is not given away, since its workers may be running.
int AgentMachine::ChooseNode(const JobShape& shape) const {
  if (const std::optional<int> missed = FindMissedNode()) return *missed;
  // After a restart, one that sat out the last quorum is known only from the job's size.
  const auto& processes = job_.replica_table().processes();
  const int past_known = std::max(
      job_.replica_table().world_size() / shape.workers,
      processes.empty() ? 0
                        : shape.FirstNode(processes.rbegin()->first) + shape.nodes_per_replica());
  // A program may end on one node before another has come, whose ranks are then still to run.
  const bool awaits_nodes = !job_.started() && !Absent().empty();
  for (int node = in_first_agent_ && !agents_.contains(0) ? 1 : 0;; ++node) {
    const auto agent = agents_.find(node);
    if (agent == agents_.end() ? !job_.started() || restarts_all() || node >= past_known
        : restarts_all()       ? !agent->second.connection
                               : agent->second.state == NodeState::kLeft && !awaits_nodes) {
      return node;
    }
  }
}

// One that the rest of its replica is waiting for. Its workers, if it has any, are of no use alone.
std::optional<int> AgentMachine::FindMissedNode() const {
  const auto waits = [](const auto& agent) {
    return agent.second.known.present &&
           agent.second.known.part.state == ReplicaPart::State::kReady;
  };
  for (const auto& [first, plan] : replica_plans_) {
    // One that the job starts with may yet come by itself.
    const bool has_begun = plan.start > 0 || job_.started();
    if (!has_begun || !std::ranges::any_of(AgentsOf(FirstRank(first)), waits)) continue;
    for (const int node : plan.absent) {
      const auto agent = agents_.find(node);
      if (agent == agents_.end() || agent->second.state != NodeState::kPresent) return node;
    }
  }
  return std::nullopt;
}

void AgentMachine::Handle(int /*node*/, Agent& agent, const AgentRegistration& /*registration*/) {
  Detach(agent);
}

void AgentMachine::Handle(int node, Agent& agent, const AgentHeartbeat& heartbeat) {
  const bool changed = !agent.heartbeat || agent.heartbeat->attempt != heartbeat.attempt ||
                       agent.heartbeat->stage != heartbeat.stage ||
                       agent.heartbeat->master != heartbeat.master;
  agent.heartbeat = heartbeat;
  agent.done = heartbeat.stage == Stage::kDone;
  if (node == 0 && !heartbeat.master.empty()) plan_.master = heartbeat.master;
  if (restarts_all() && heartbeat.stage == Stage::kGaveUp) {
    plan_.failure.Update(absl::AbortedError(heartbeat.reason));
  } else if (restarts_all() && heartbeat.attempt > plan_.attempt) {
    // From any other stage, it is this coordinator that has forgotten.
    Restart(heartbeat.attempt, heartbeat.stage == Stage::kStopping ? heartbeat.reason : "");
  }
  if (changed) Replan();
  if (changed || heartbeat.part != agent.known.part) {
    if (heartbeat.part.exit != agent.known.part.exit) agent.known.exit_heard = ++exits_heard_;
    agent.known.present = heartbeat.stage != Stage::kDone && heartbeat.stage != Stage::kGaveUp;
    agent.known.part = heartbeat.part;
    agent.known.gave_up = heartbeat.stage == Stage::kGaveUp ? heartbeat.reason : "";
    ReplanReplica(node);
  }
  SendHeartbeatResponse(node, agent);
}

void AgentMachine::Handle(int node, Agent& agent, const ExitReport& report) {
  // Any node of a replica may say this, since a replica's state dies with any of its shards.
  if (layout().FirstNode(report.replica) != layout().FirstNode(node)) return;
  ExitReport& exit = effects_.exits.emplace_back(report);
  exit.vacates |= agent.drained.contains(report.replica);
  // The job must not wait for a restart that lacks a node.
  const auto plan = replica_plans_.find(layout().FirstNode(node));
  if (exit.restarting && plan != replica_plans_.end() && !plan->second.absent.empty() &&
      !restarts_all()) {
    exit.restarting = false;
    exit.vacates = true;
  }
  if (!report.restarting) agent.retired.insert(report.replica);
}

void AgentMachine::Handle(int node, Agent& agent, const AgentLeave& leave) {
  // Or the job would wait for those that never started.
  if (!restarts_all()) ReportExits(node, agent, /*restarting=*/false, leave.vacates);
  Depart(node, agent, NodeState::kLeft);
  // The next run must not find this one's barriers passed.
  effects_.fresh_start = AllHaveLeft() && Absent().empty();
}

void AgentMachine::ReportExits(int node, const Agent& agent, bool restarting, bool vacates) {
  for (int rank = 0; rank < shape_->workers; rank += shape_->ranks_per_replica) {
    effects_.exits.push_back({ReplicaId{Raw(layout().FirstReplica(node)) + rank},
                              LaunchId{Raw(agent.registration.incarnation)}, restarting, vacates});
  }
}

void AgentMachine::Depart(int node, Agent& agent, NodeState state) {
  Detach(agent);
  agent.state = state;
  agent.heartbeat.reset();
  agent.known.present = false;
  ReplanReplica(node);
  const event::NodeChanged change = {node, agent.registration.name,
                                     state == NodeState::kLost ? Change::kLost : Change::kLeft};
  effects_.events.emplace_back(change);
  if (restarts_all() && plan_.go && !plan_.done && plan_.failure.ok()) {
    Restart(plan_.attempt + 1, Describe(change));
  }
  Replan();
}

void AgentMachine::Detach(Agent& agent) {
  if (const std::optional<ConnectionId> connection =
          std::exchange(agent.connection, std::nullopt)) {
    connections_.erase(*connection);
    effects_.close.push_back(*connection);
  }
}

void AgentMachine::Restart(int attempt, const std::string& reason) {
  plan_ = {.attempt = attempt, .reason = reason, .master = plan_.master, .failure = plan_.failure};
  if (!reason.empty()) effects_.events.emplace_back(event::Restarting{attempt, reason});
}

void AgentMachine::Replan() {
  if (restarts_all()) return ReplanAttempt();
  if (plan_.go) return ReplanEnd();
  const auto first = agents_.find(0);
  plan_.go = !plan_.master.empty() || job_.started() ||
             (first != agents_.end() && first->second.state == NodeState::kLeft);
  plan_.waiting = plan_.go ? "" : WaitingFor({0});
}

// The job's own checkpoint folder may go only when no worker can need it again.
void AgentMachine::ReplanEnd() {
  const auto runs = [](const auto& agent) {
    return agent.second.state == NodeState::kPresent && !agent.second.done;
  };
  const auto is_done = [](const auto& agent) { return agent.second.done; };
  plan_.done = std::ranges::any_of(agents_, is_done) && std::ranges::none_of(agents_, runs);
  plan_.clean = plan_.done && std::ranges::all_of(agents_, is_done) && Absent().empty();
}

void AgentMachine::ReplanAttempt() {
  std::vector<int> awaited;
  std::array<int, Raw(Stage::kGaveUp) + 1> at = {};
  for (int node = 0; node < shape_->nodes; ++node) {
    const auto agent = agents_.find(node);
    const AgentHeartbeat* heartbeat =
        agent != agents_.end() && agent->second.heartbeat ? &*agent->second.heartbeat : nullptr;
    if (heartbeat == nullptr || heartbeat->attempt != plan_.attempt ||
        heartbeat->stage == Stage::kStopping) {
      awaited.push_back(node);
    } else {
      ++at[Raw(heartbeat->stage)];
    }
  }
  const int ready = at[Raw(Stage::kReady)];
  if (!plan_.go && ready > 0 && at[Raw(Stage::kRunning)] + at[Raw(Stage::kDone)] > 0) {
    Restart(plan_.attempt + 1, "a host came back while the coordinator was away");
    return;
  }
  if (!plan_.go && awaited.empty()) {
    plan_.go = true;
    effects_.fresh_start = ready == shape_->nodes;
    if (effects_.fresh_start && job_.started()) {
      for (const auto& [node, agent] : agents_)
        ReportExits(node, agent, /*restarting=*/true, false);
    }
  }
  plan_.done |= at[Raw(Stage::kDone)] == shape_->nodes;
  plan_.waiting = plan_.go ? "" : WaitingFor(awaited);
  plan_.clean = plan_.done;
}

void AgentMachine::ReplanReplica(int node) {
  if (!layout().spans_nodes()) return;
  const int first = layout().FirstNode(node);
  std::vector<KnownPart> nodes(layout().nodes_per_replica());
  for (const auto& [number, agent] : AgentsOf(FirstRank(first)))
    nodes[number - first] = agent.known;
  for (int number = first; KnownPart & known : nodes) known.node = number++;
  const ReplicaPlan plan = PlanReplica(nodes);
  const ReplicaPlan before = std::exchange(replica_plans_[first], plan);
  if (before != plan) replanned_.insert(first);
  // Those that lack a node wait for as long as another replica runs.
  if (IsActive(before) == IsActive(plan) || OtherReplicasRun(node)) return;
  for (const auto& [other, others_plan] : replica_plans_) {
    if (!others_plan.absent.empty()) replanned_.insert(other);
  }
}

bool AgentMachine::OtherReplicasRun(int node) const {
  return std::ranges::any_of(replica_plans_, [&](const auto& plan) {
    return plan.first != layout().FirstNode(node) && IsActive(plan.second);
  });
}

void AgentMachine::SendHeartbeatResponse(int node, const Agent& agent) {
  if (!agent.connection || !agent.heartbeat) return;
  HeartbeatResponse response = {agent.heartbeat->number,
                                plan_,
                                job_.status(layout().FirstReplica(node), layout().span()),
                                {agent.drained.begin(), agent.drained.end()}};
  if (layout().spans_nodes()) {
    response.replica = replica_plans_.at(layout().FirstNode(node));
    response.replica.others_run =
        agent.known.part.state == ReplicaPart::State::kReady && OtherReplicasRun(node);
  }
  effects_.send.emplace_back(*agent.connection, std::move(response));
}

Effects AgentMachine::End() {
  announced_.waiting = plan_.waiting;  // That alone can wait for each node's next heartbeat.
  if (announced_ != plan_) {
    announced_ = plan_;
    for (const auto& [node, agent] : agents_) SendHeartbeatResponse(node, agent);
  }
  for (const int first : std::exchange(replanned_, {})) {
    for (const auto& [node, agent] : AgentsOf(FirstRank(first))) SendHeartbeatResponse(node, agent);
  }
  return std::exchange(effects_, {});
}

Effects AgentMachine::Drain(const std::vector<ReplicaId>& replicas,
                            const absl::btree_set<int>& nodes) {
  for (auto& [node, agent] : agents_) {
    if (!nodes.contains(node) || agent.state == NodeState::kLeft) continue;
    const ReplicaId first = layout().FirstReplica(node);
    agent.drained.insert(
        std::ranges::lower_bound(replicas, first),
        std::ranges::lower_bound(replicas, ReplicaId{Raw(first) + layout().span()}));
    SendHeartbeatResponse(node, agent);
  }
  return End();
}

bool AgentMachine::IsDrained(ReplicaId replica) const {
  return shape_ && std::ranges::any_of(AgentsOf(replica), [&](const auto& agent) {
           return agent.second.drained.contains(replica) && !agent.second.retired.contains(replica);
         });
}

std::string AgentMachine::waiting() const {
  if (agents_.empty()) return "";
  if (!plan_.waiting.empty()) return plan_.waiting;
  std::vector<std::string> waits;
  for (const auto& [first, plan] : replica_plans_) {
    if (plan.running || plan.absent.empty() ||
        std::ssize(plan.absent) == layout().nodes_per_replica() ||
        waits.size() == kMostWaitsShown) {
      continue;
    }
    waits.push_back(WaitOfReplica(FirstRank(first), shape_->ranks_per_replica, plan));
  }
  return absl::StrJoin(waits, "; ");
}

std::vector<NodeStatus> AgentMachine::status() const {
  std::vector<NodeStatus> all;
  for (const auto& [node, agent] : agents_) {
    const bool draining = agent.state == NodeState::kPresent &&
                          std::ssize(agent.drained) == layout().replicas_per_node();
    all.push_back({node, agent.registration.name, draining ? NodeState::kDraining : agent.state,
                   FirstRank(node), shape_->workers});
    if (agent.state != NodeState::kPresent) continue;
    std::ranges::set_difference(agent.drained, agent.retired,
                                std::back_inserter(all.back().leaving));
  }
  return all;
}

std::vector<int> AgentMachine::Dependents(bool or_expected) const {
  std::vector<int> nodes = or_expected ? Absent() : std::vector<int>();
  for (const auto& [node, agent] : agents_) {
    if (agent.state == NodeState::kPresent) nodes.push_back(node);
  }
  std::ranges::sort(nodes);
  return nodes;
}

// Without the other nodes' ranks, so that a quorum costs each node no more in a larger job.
std::optional<Event> AgentMachine::ShareOf(const Event& event, int node) const {
  if (IsOneOf<event::Recovered, event::Draining, event::Restarting>(event)) return std::nullopt;
  const auto* formed = std::get_if<event::QuorumFormed>(&event);
  if (formed == nullptr) return event;
  const auto own = [&](const std::vector<ReplicaId>& ranks) {
    const ReplicaId first = layout().FirstReplica(node);
    return std::vector(std::ranges::lower_bound(ranks, first),
                       std::ranges::lower_bound(ranks, ReplicaId{Raw(first) + layout().span()}));
  };
  return event::QuorumFormed{formed->quorum,       formed->step,        own(formed->members),
                             own(formed->healing), own(formed->spares), formed->stage,
                             formed->fresh};
}

Effects AgentMachine::ForwardEvents(const std::vector<Event>& events) {
  if (connections_.empty()) return {};
  absl::btree_map<int, std::vector<Event>> shares;
  for (const Event& event : events) {
    const auto* commit = std::get_if<event::Committed>(&event);
    const bool first_commit =
        commit != nullptr && std::exchange(committed_, commit->quorum) != commit->quorum;
    if (const std::optional<ReplicaId> subject = SubjectOf(event); subject && !first_commit) {
      for (const auto& [node, agent] : AgentsOf(*subject)) shares[node].push_back(event);
      continue;
    }
    // Only the first node logs these, or each would have a line for every other.
    if (IsOneOf<event::NodeChanged>(event)) {
      shares[connections_.begin()->second].push_back(event);
      continue;
    }
    for (const auto& [connection, node] : connections_) {
      if (std::optional<Event> share = ShareOf(event, node))
        shares[node].push_back(*std::move(share));
    }
  }
  for (auto& [node, share] : shares) {
    const auto agent = agents_.find(node);
    if (agent == agents_.end() || !agent->second.connection) continue;
    for (Event& event : share)
      effects_.send.emplace_back(*agent->second.connection, std::move(event));
    SendHeartbeatResponse(node, agent->second);
  }
  return End();
}

}  // namespace muster::agents
