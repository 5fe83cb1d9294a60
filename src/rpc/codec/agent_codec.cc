#include "rpc/codec/agent_codec.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "base/limits.h"
#include "base/variants.h"
#include "muster/v1/agent.pb.h"
#include "rpc/codec/fields.h"
#include "rpc/codec/report_codec.h"

namespace muster::agents {
namespace {

using session::FromMicros;
using session::Put;
using session::RanksFrom;
using session::StatusFrom;
using WireEvent = v1::AgentUpdate::Event;

constexpr int kMostAttempts = std::numeric_limits<int>::max() / 2;

absl::Status Malformed() { return absl::InvalidArgumentError("a field is out of range"); }

bool Within(std::int64_t value, std::int64_t lowest, std::int64_t highest) {
  return value >= lowest && value <= highest;
}

std::string Cut(const std::string& reason) { return reason.substr(0, kMaxReasonBytes); }

void Write(const AgentRegistration& registration, v1::AgentMessage& message) {
  v1::AgentMessage::AgentRegistration& wire = *message.mutable_registration();
  wire.set_node(registration.node);
  wire.set_nodes(registration.nodes);
  wire.set_incarnation(Raw(registration.incarnation));
  wire.set_name(registration.name.substr(0, kMaxNameBytes));
  wire.set_job_id(registration.job_id);
  wire.set_workers(registration.workers);
  wire.set_ranks_per_replica(registration.ranks_per_replica);
  wire.set_restart_all(registration.restart_all);
  wire.set_returning(registration.returning);
}

void Write(const AgentHeartbeat& heartbeat, v1::AgentMessage& message) {
  v1::AgentMessage::AgentHeartbeat& wire = *message.mutable_heartbeat();
  wire.set_number(heartbeat.number);
  wire.set_attempt(heartbeat.attempt);
  wire.set_stage(Raw(heartbeat.stage));
  wire.set_reason(Cut(heartbeat.reason));
  wire.set_master(heartbeat.master);
}

void Write(const ExitReport& report, v1::AgentMessage& message) {
  message.mutable_exit()->set_replica(Raw(report.replica));
  message.mutable_exit()->set_launch(Raw(report.launch));
  message.mutable_exit()->set_restarting(report.restarting);
  message.mutable_exit()->set_vacates(report.vacates);
}

void Write(const AgentLeave& leave, v1::AgentMessage& message) {
  message.mutable_leave()->set_vacates(leave.vacates);
}

absl::StatusOr<AgentMessage> Read(const v1::AgentMessage::AgentRegistration& wire) {
  if (wire.node() >= kMaxRanks || !Within(wire.nodes(), 0, kMaxRanks) || wire.incarnation() == 0 ||
      !Within(wire.workers(), 1, kMaxWorkers) || wire.ranks_per_replica() < 1 ||
      wire.workers() % wire.ranks_per_replica() != 0) {
    return Malformed();
  }
  return AgentRegistration{wire.node(),
                           wire.nodes(),
                           Incarnation{wire.incarnation()},
                           wire.name().substr(0, kMaxNameBytes),
                           Cut(wire.job_id()),
                           wire.workers(),
                           wire.ranks_per_replica(),
                           wire.restart_all(),
                           wire.returning()};
}

absl::StatusOr<AgentMessage> Read(const v1::AgentMessage::AgentHeartbeat& wire) {
  if (!Within(wire.attempt(), 0, kMostAttempts) || !Within(wire.stage(), 0, Raw(Stage::kGaveUp)) ||
      wire.master().size() > kMaxAddressBytes) {
    return Malformed();
  }
  return AgentHeartbeat{wire.number(), wire.attempt(), static_cast<Stage>(wire.stage()),
                        Cut(wire.reason()), wire.master()};
}

void Write(const Admission& admission, v1::AgentUpdate& update) {
  v1::AgentUpdate::Admission& wire = *update.mutable_admission();
  const QuorumOptions& rules = admission.rules;
  wire.set_node(admission.node);
  wire.set_nodes(admission.nodes);
  wire.set_run(admission.run);
  wire.set_min_replicas(rules.min_replicas);
  wire.set_max_replicas(rules.max_replicas);
  wire.set_shrink_only(rules.shrink_only);
  wire.set_join_timeout_micros(absl::ToInt64Microseconds(rules.join_timeout));
  wire.set_heartbeat_timeout_micros(absl::ToInt64Microseconds(rules.heartbeat_timeout));
  wire.set_step_timeout_micros(absl::ToInt64Microseconds(rules.step_timeout));
  wire.set_rollback_after_micros(absl::ToInt64Microseconds(rules.rollback_after));
}

void Write(const HeartbeatResponse& heartbeat_response, v1::AgentUpdate& update) {
  v1::AgentUpdate::HeartbeatResponse& wire = *update.mutable_heartbeat_response();
  const Plan& plan = heartbeat_response.plan;
  wire.set_number(heartbeat_response.number);
  wire.set_attempt(plan.attempt);
  wire.set_reason(plan.reason);
  wire.set_go(plan.go);
  wire.set_master(plan.master);
  wire.set_done(plan.done);
  wire.set_clean(plan.clean);
  Put(plan.failure, *wire.mutable_failure());
  wire.set_waiting(plan.waiting);
  session::PutJob(heartbeat_response.job, *wire.mutable_job());
  Put(heartbeat_response.drained, *wire.mutable_drained());
}

void Write(const Event& event, v1::AgentUpdate& update) {
  WireEvent& wire = *update.mutable_event();
  wire.set_kind(NameOf(event));
  const auto common = [&](const auto& e) {
    if constexpr (requires { e.replica; }) wire.set_replica(Raw(e.replica));
    if constexpr (requires { e.launch; }) wire.set_launch(Raw(e.launch));
    if constexpr (requires { e.quorum; }) wire.set_quorum(Raw(e.quorum));
    if constexpr (requires { e.step; }) wire.set_step(e.step);
    if constexpr (requires { e.stage; }) wire.set_stage(e.stage);
    if constexpr (requires { e.reason; }) wire.set_text(e.reason);
    if constexpr (requires { e.name; }) wire.set_text(e.name);
    if constexpr (requires { e.duration; }) wire.set_micros(absl::ToInt64Microseconds(e.duration));
  };
  const Overloaded particular = {
      [&](const event::QuorumFormed& e) {
        Put(e.members, *wire.mutable_ranks());
        wire.set_detail(e.fresh ? 1 : 0);
      },
      [&](const event::Healed& e) {
        Put(e.sources, *wire.mutable_ranks());
        wire.set_number(static_cast<std::int64_t>(e.bytes));
        wire.set_detail(static_cast<std::int64_t>(e.skipped_bytes));
      },
      [&](const event::Left& e) { wire.set_detail(e.last_holder ? 1 : 0); },
      [&](const event::Quarantined& e) { wire.set_number(Raw(e.peer)); },
      [&](const event::RolledBack& e) {
        wire.set_number(e.from_step);
        wire.set_step(e.to_step);
      },
      [&](const event::Diverged& e) {
        Put(e.replicas, *wire.mutable_ranks());
        wire.set_detail(e.tie ? 1 : 0);
      },
      [&](const event::Misconfigured& e) { wire.set_text(e.problem); },
      [&](const event::Failed& e) { wire.set_text(std::string(e.error.message())); },
      [&](const event::NodeChanged& e) {
        wire.set_number(e.node);
        wire.set_detail(Raw(e.kind));
      },
      [](const auto& /*other*/) {}};
  std::visit(common, event);
  std::visit(particular, event);
}

void Write(const Refusal& refusal, v1::AgentUpdate& update) {
  Put(refusal.error, *update.mutable_refusal());
}

absl::StatusOr<AgentUpdate> Read(const v1::AgentUpdate::Admission& wire) {
  const QuorumOptions rules = {.min_replicas = wire.min_replicas(),
                               .max_replicas = wire.max_replicas(),
                               .shrink_only = wire.shrink_only(),
                               .join_timeout = FromMicros(wire.join_timeout_micros()),
                               .heartbeat_timeout = FromMicros(wire.heartbeat_timeout_micros()),
                               .step_timeout = FromMicros(wire.step_timeout_micros()),
                               .rollback_after = FromMicros(wire.rollback_after_micros())};
  if (!Within(wire.node(), 0, kMaxRanks - 1) || !Within(wire.nodes(), 1, kMaxRanks) ||
      !rules.Validate().ok()) {
    return Malformed();
  }
  return Admission{wire.node(), wire.nodes(), rules, wire.run()};
}

absl::StatusOr<AgentUpdate> Read(const v1::AgentUpdate::HeartbeatResponse& wire) {
  if (!Within(wire.attempt(), 0, kMostAttempts + 1)) return Malformed();
  return HeartbeatResponse{wire.number(),
                           {wire.attempt(), wire.reason(), wire.go(), wire.master(), wire.done(),
                            StatusFrom(wire.failure()), wire.waiting(), wire.clean()},
                           session::JobFrom(wire.job()),
                           RanksFrom(wire.drained())};
}

absl::StatusOr<AgentUpdate> Read(const WireEvent& wire) {
  using Change = event::NodeChanged::Kind;
  const ReplicaId replica{wire.replica()};
  const LaunchId launch{wire.launch()};
  const QuorumId quorum{wire.quorum()};
  const absl::Duration duration = FromMicros(wire.micros());
  const auto small = static_cast<int>(std::clamp<std::int64_t>(wire.number(), 0, kMaxRanks));
  const auto change =
      static_cast<Change>(std::clamp<std::int64_t>(wire.detail(), 0, Raw(Change::kLost)));
  const int stage = std::clamp(wire.stage(), 0, kMaxStages);
  std::array<Event, 15> readings = {
      event::Connected{replica, launch, wire.text()},
      event::Evicted{replica, launch, wire.text()},
      event::QuorumBroken{quorum, wire.text()},
      event::QuorumFormed{
          quorum, wire.step(), RanksFrom(wire.ranks()), {}, {}, stage, wire.detail() != 0},
      event::Diverged{RanksFrom(wire.ranks()), wire.step(), wire.text(), wire.detail() != 0},
      event::Healed{replica, static_cast<std::uint64_t>(wire.number()), RanksFrom(wire.ranks()),
                    duration, static_cast<std::uint64_t>(wire.detail())},
      event::Committed{replica, launch, quorum, wire.step()},
      event::Quarantined{replica, ReplicaId{small}, duration},
      event::RolledBack{wire.number(), wire.step()},
      event::Waiting{wire.text()},
      event::Misconfigured{wire.text()},
      event::Finished{wire.step(), stage},
      event::Failed{absl::AbortedError(wire.text())},
      event::Left{replica, launch, wire.detail() != 0},
      event::NodeChanged{small, wire.text(), change}};
  for (Event& reading : readings) {
    if (wire.kind() == NameOf(reading)) return std::move(reading);
  }
  return Malformed();
}

template <typename Wire, typename Message>
absl::Cord Serialize(const Message& message) {
  Wire wire;
  std::visit([&](const auto& content) { Write(content, wire); }, message);
  return absl::Cord(wire.SerializeAsString());
}

}  // namespace

absl::Cord Encode(const AgentMessage& message) { return Serialize<v1::AgentMessage>(message); }

absl::Cord Encode(const AgentUpdate& update) { return Serialize<v1::AgentUpdate>(update); }

absl::StatusOr<AgentMessage> DecodeAgentMessage(const std::string& bytes) {
  v1::AgentMessage wire;
  if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("it is malformed");
  if (wire.has_registration()) return Read(wire.registration());
  if (wire.has_heartbeat()) return Read(wire.heartbeat());
  if (wire.has_leave()) return AgentLeave{wire.leave().vacates()};
  if (!wire.has_exit() || !Within(wire.exit().replica(), 0, kMaxRanks - 1)) return Malformed();
  return ExitReport{ReplicaId{wire.exit().replica()}, LaunchId{wire.exit().launch()},
                    wire.exit().restarting(), wire.exit().vacates()};
}

absl::StatusOr<AgentUpdate> DecodeAgentUpdate(const std::string& bytes) {
  v1::AgentUpdate wire;
  if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("it is malformed");
  if (wire.has_admission()) return Read(wire.admission());
  if (wire.has_heartbeat_response()) return Read(wire.heartbeat_response());
  if (wire.has_event()) return Read(wire.event());
  if (wire.refusal().code() == 0) return Malformed();
  return Refusal{StatusFrom(wire.refusal())};
}

}  // namespace muster::agents
