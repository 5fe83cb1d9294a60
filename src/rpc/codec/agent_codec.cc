#include "rpc/codec/agent_codec.h"

#include <array>
#include <csignal>
#include <limits>
#include <utility>

#include "muster/v1/agent.pb.h"
#include "protocol/agents/job_shape.h"
#include "rpc/codec/shared_tables.h"

namespace muster::tables {
namespace {

constexpr int kMostAttempts = std::numeric_limits<int>::max() / 2;

template <std::size_t... kKinds>
Event EmptyEvent(std::size_t kind, std::index_sequence<kKinds...> /*all*/) {
  static const std::array empty = {Event(std::in_place_index<kKinds>)...};
  return empty[kind];
}

// One for all kinds of event. It has those members that an agent uses.
void EventTable(auto& event, auto& wire, Codec& codec) {
  if constexpr (requires { event.replica; }) MUSTER_FIELD(replica, event.replica);
  if constexpr (requires { event.launch; }) MUSTER_FIELD(launch, event.launch);
  if constexpr (requires { event.quorum; }) MUSTER_FIELD(quorum, event.quorum);
  if constexpr (requires { event.step; }) MUSTER_FIELD(step, event.step);
  if constexpr (requires { event.to_step; }) MUSTER_FIELD(step, event.to_step);
  if constexpr (requires { event.from_step; }) MUSTER_FIELD(from_step, event.from_step);
  if constexpr (requires { event.stage; }) MUSTER_FIELD(stage, event.stage);
  if constexpr (requires { event.reason; }) MUSTER_FIELD(text, event.reason);
  if constexpr (requires { event.name; }) MUSTER_FIELD(text, event.name);
  if constexpr (requires { event.problem; }) MUSTER_FIELD(text, event.problem);
  if constexpr (requires { event.error; }) MUSTER_FIELD(error, event.error);
  if constexpr (requires { event.members; }) MUSTER_FIELD(ranks, event.members);
  if constexpr (requires { event.sources; }) MUSTER_FIELD(ranks, event.sources);
  if constexpr (requires { event.replicas; }) MUSTER_FIELD(ranks, event.replicas);
  if constexpr (requires { event.duration; }) MUSTER_FIELD(micros, event.duration);
  if constexpr (requires { event.bytes; }) MUSTER_FIELD(bytes, event.bytes);
  if constexpr (requires { event.skipped_bytes; }) MUSTER_FIELD(skipped_bytes, event.skipped_bytes);
  if constexpr (requires { event.fresh; }) MUSTER_FIELD(flag, event.fresh);
  if constexpr (requires { event.last_holder; }) MUSTER_FIELD(flag, event.last_holder);
  if constexpr (requires { event.tie; }) MUSTER_FIELD(flag, event.tie);
  if constexpr (requires { event.gets_fewer; }) MUSTER_FIELD(flag, event.gets_fewer);
  if constexpr (requires { event.percent; }) MUSTER_FIELD(percent, event.percent);
  if constexpr (requires { event.peer; }) MUSTER_FIELD(peer, event.peer);
  if constexpr (requires { event.node; }) MUSTER_FIELD(node, event.node);
  if constexpr (requires { event.kind; }) MUSTER_FIELD(change, event.kind);
}

}  // namespace

void Table(Is<Event> auto& event, auto& wire, Codec& codec) {
  constexpr std::size_t kKinds = std::variant_size_v<Event>;
  if constexpr (kIsConst<decltype(event)>) {
    wire.set_kind(event.index());
  } else {
    codec.Require(wire.kind() < kKinds, "kind of event");
    event = EmptyEvent(wire.kind() % kKinds, std::make_index_sequence<kKinds>());
  }
  std::visit([&](auto& content) { EventTable(content, wire, codec); }, event);
  codec.RequireWithin(wire.stage(), 0, kMaxStages, "stage");
  codec.RequireWithin(wire.node(), 0, kMaxRanks, "node");
  codec.RequireWithin(wire.change(), 0, Raw(muster::event::NodeChanged::Kind::kLost), "change");
}

void Table(Is<agents::AgentRegistration> auto& agent, auto& wire, Codec& codec) {
  MUSTER_FIELD(node, agent.node);
  MUSTER_FIELD(nodes, agent.nodes);
  MUSTER_FIELD(incarnation, agent.incarnation);
  MUSTER_FIELD(name, Cut(agent.name, kMaxNameBytes));
  MUSTER_FIELD(job_id, Cut(agent.job_id));
  MUSTER_FIELD(workers, agent.workers);
  MUSTER_FIELD(ranks_per_replica, agent.ranks_per_replica);
  MUSTER_FIELD(restart_all, agent.restart_all);
  MUSTER_FIELD(returning, agent.returning);
  codec.Require(agent.node < kMaxRanks, "node");
  codec.RequireWithin(agent.nodes, 0, kMaxRanks, "number of nodes");
  codec.Require(agent.incarnation != Incarnation{}, "incarnation");
  codec.RequireWithin(agent.workers, 1, agents::kMaxWorkers, "number of workers");
  codec.Require(agent.workers >= 1 && agent.ranks_per_replica >= 1 &&
                    agent.ranks_per_replica <= agents::kMaxRanksPerReplica &&
                    agents::JobShape{agent.workers, agent.ranks_per_replica}.is_valid(),
                "number of ranks per replica");
}

void Table(Is<agents::PartExit> auto& exit, auto& wire, Codec& codec) {
  MUSTER_FIELD(shard, exit.shard);
  MUSTER_FIELD(status, exit.status);
  MUSTER_FIELD(signal, exit.signal);
  MUSTER_FIELD(symptom, Cut(exit.symptom));
  MUSTER_FIELD(stages, exit.stages);
  MUSTER_FIELD(blame, exit.blame);
  MUSTER_FIELD(drilled, exit.drilled);
  codec.RequireWithin(exit.shard, 0, agents::kMaxRanksPerReplica - 1, "shard");
  codec.RequireWithin(exit.signal, 0, NSIG - 1, "signal");
  codec.RequireWithin(exit.stages, 0, kMaxStages, "number of stages");
}

void Table(Is<agents::ReplicaPart> auto& part, auto& wire, Codec& codec) {
  MUSTER_FIELD(start, part.start);
  MUSTER_FIELD(state, part.state);
  MUSTER_FIELD(launch, part.launch);
  MUSTER_FIELD(master, part.master);
  MUSTER_OPTIONAL(exit, part.exit);
  codec.RequireWithin(part.start, 0, kMostAttempts, "number of starts");
  codec.Require(part.state <= agents::ReplicaPart::State::kRunning, "state of a replica");
  RequireAddress(part.master, codec);
}

void Table(Is<agents::AgentHeartbeat> auto& heartbeat, auto& wire, Codec& codec) {
  MUSTER_FIELD(number, heartbeat.number);
  MUSTER_FIELD(attempt, heartbeat.attempt);
  MUSTER_FIELD(stage, heartbeat.stage);
  MUSTER_FIELD(reason, Cut(heartbeat.reason));
  MUSTER_FIELD(master, heartbeat.master);
  MUSTER_FIELD(part, heartbeat.part);
  codec.RequireWithin(heartbeat.attempt, 0, kMostAttempts, "attempt");
  codec.Require(heartbeat.stage <= agents::Stage::kGaveUp, "stage");
  RequireAddress(heartbeat.master, codec);
}

void Table(Is<agents::ExitReport> auto& report, auto& wire, Codec& codec) {
  MUSTER_FIELD(replica, report.replica);
  MUSTER_FIELD(launch, report.launch);
  MUSTER_FIELD(restarting, report.restarting);
  MUSTER_FIELD(vacates, report.vacates);
}

void Table(Is<agents::AgentLeave> auto& leave, auto& wire, Codec& codec) {
  MUSTER_FIELD(vacates, leave.vacates);
}

void Table(Is<agents::AgentMessage> auto& message, auto& wire, Codec& codec) {
  MUSTER_KIND(registration, agents::AgentRegistration, message);
  MUSTER_KIND(heartbeat, agents::AgentHeartbeat, message);
  MUSTER_KIND(exit, agents::ExitReport, message);
  MUSTER_KIND(leave, agents::AgentLeave, message);
  codec.Require(wire.kind_case() != 0, "kind of message");
}

void Table(Is<agents::Admission> auto& admission, auto& wire, Codec& codec) {
  MUSTER_FIELD(node, admission.node);
  MUSTER_FIELD(nodes, admission.nodes);
  MUSTER_FIELD(run, admission.run);
  MUSTER_FIELD(min_replicas, admission.rules.min_replicas);
  MUSTER_FIELD(max_replicas, admission.rules.max_replicas);
  MUSTER_FIELD(shrink_only, admission.rules.shrink_only);
  MUSTER_FIELD(join_timeout_micros, admission.rules.join_timeout);
  MUSTER_FIELD(heartbeat_timeout_micros, admission.rules.heartbeat_timeout);
  MUSTER_FIELD(step_timeout_micros, admission.rules.step_timeout);
  MUSTER_FIELD(rollback_after_micros, admission.rules.rollback_after);
  codec.RequireWithin(admission.node, 0, kMaxRanks - 1, "node");
  codec.RequireWithin(admission.nodes, 1, kMaxRanks, "number of nodes");
  codec.Require(admission.rules.Validate().ok(), "set of rules");
}

void Table(Is<agents::ReplicaPlan> auto& plan, auto& wire, Codec& codec) {
  MUSTER_FIELD(start, plan.start);
  MUSTER_FIELD(launch, plan.launch);
  MUSTER_FIELD(master, plan.master);
  MUSTER_FIELD(running, plan.running);
  MUSTER_FIELD(first_succeeded, plan.first_succeeded);
  MUSTER_OPTIONAL(failure, plan.failure);
  MUSTER_FIELD(lost, plan.lost);
  MUSTER_FIELD(ready, plan.ready);
  MUSTER_FIELD(absent, plan.absent);
  MUSTER_FIELD(gave_up, Cut(plan.gave_up));
  MUSTER_FIELD(others_run, plan.others_run);
  codec.RequireWithin(plan.start, 0, kMostAttempts, "number of starts");
  for (const auto* nodes : {&plan.lost, &plan.absent}) {
    for (const int node : *nodes) codec.RequireWithin(node, 0, kMaxRanks - 1, "node");
  }
}

void Table(Is<agents::HeartbeatResponse> auto& response, auto& wire, Codec& codec) {
  MUSTER_FIELD(number, response.number);
  MUSTER_FIELD(attempt, response.plan.attempt);
  MUSTER_FIELD(reason, response.plan.reason);
  MUSTER_FIELD(go, response.plan.go);
  MUSTER_FIELD(master, response.plan.master);
  MUSTER_FIELD(done, response.plan.done);
  MUSTER_FIELD(failure, response.plan.failure);
  MUSTER_FIELD(waiting, response.plan.waiting);
  MUSTER_FIELD(clean, response.plan.clean);
  MUSTER_FIELD(job, response.job);
  MUSTER_FIELD(drained, response.drained);
  MUSTER_FIELD(replica, response.replica);
  codec.RequireWithin(response.plan.attempt, 0, kMostAttempts + 1, "attempt");
}

void Table(Is<agents::AgentUpdate> auto& update, auto& wire, Codec& codec) {
  MUSTER_KIND(admission, agents::Admission, update);
  MUSTER_KIND(heartbeat_response, agents::HeartbeatResponse, update);
  MUSTER_KIND(event, Event, update);
  MUSTER_KIND(refusal, Refusal, update);
  codec.Require(wire.kind_case() != 0, "kind of message");
}

}  // namespace muster::tables

namespace muster::agents {

absl::Cord Encode(const AgentMessage& message) {
  return absl::Cord(tables::ToBytes<v1::AgentMessage>(message));
}

absl::Cord Encode(const AgentUpdate& update) {
  return absl::Cord(tables::ToBytes<v1::AgentUpdate>(update));
}

absl::StatusOr<AgentMessage> DecodeAgentMessage(const std::string& bytes) {
  return tables::FromBytes<AgentMessage, v1::AgentMessage>(bytes);
}

absl::StatusOr<AgentUpdate> DecodeAgentUpdate(const std::string& bytes) {
  return tables::FromBytes<AgentUpdate, v1::AgentUpdate>(bytes);
}

}  // namespace muster::agents
