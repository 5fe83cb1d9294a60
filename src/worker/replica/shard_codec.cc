#include "worker/replica/shard_codec.h"

#include <utility>

#include <absl/strings/cord.h>
#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/status.h"
#include "muster/v1/shard.pb.h"
#include "rpc/codec/fields.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {
namespace {

using Wire = v1::CrewMessage;
using Parsed = absl::StatusOr<std::optional<CrewMessage>>;

absl::Status Bad(const char* field) {
  return absl::InvalidArgumentError(absl::StrCat("its ", field, " is out of range"));
}

void Put(const Report& report, Wire& message) {
  Wire::Report& wire = *message.mutable_report();
  wire.set_kind(Raw(report.kind));
  if (report.fault) {
    *wire.mutable_fault() = Encode(MemberMessage(Join{.fault = report.fault})).join().fault();
  }
  wire.set_skip(report.skip);
  wire.set_spoilt(report.spoilt);
  wire.set_leave_after_step(report.leave_after_step);
  wire.set_writing(report.writing);
  wire.set_total_steps(report.total_steps);
  wire.set_address(report.address);
  session::Put(report.damage, *wire.mutable_damage());
  wire.set_hash(report.hash);
  wire.set_bytes(report.bytes);
  wire.set_skipped_bytes(report.skipped_bytes);
  wire.set_stop(report.stop);
  wire.set_wants_checkpoint(report.wants_checkpoint);
  wire.set_reduced_gradient(report.reduced_gradient);
  wire.set_departure(Raw(report.departure));
  wire.set_overwritten(report.overwritten);
  wire.set_buffers(report.buffers);
}

void Put(const Order& order, Wire& message) {
  Wire::Order& wire = *message.mutable_order();
  wire.set_kind(Raw(order.kind));
  wire.set_step(order.step);
  wire.set_tag(order.tag);
  if (order.quorum) {
    *wire.mutable_quorum() = Encode(CoordinatorMessage(Announcement{.quorum = order.quorum}));
  }
  wire.set_position(order.position);
  wire.set_round(order.round);
  for (const std::string& address : order.addresses) wire.add_addresses(address);
  wire.set_outcome(Raw(order.outcome));
  session::Put(order.end, *wire.mutable_end());
  wire.set_job_finished(IsJobFinishedError(order.end));
  wire.set_left(IsLeftError(order.end));
  wire.set_others_have_state(order.others_have_state);
  wire.set_watches_gradients(order.watches_gradients);
}

void Put(const Pulse& pulse, Wire& message) {
  Wire::Pulse& wire = *message.mutable_pulse();
  wire.set_in_program(pulse.in_program);
  wire.set_calls(pulse.calls);
  wire.set_leave_after_step(pulse.leave_after_step);
  wire.set_own_work(pulse.own_work);
  wire.set_terminating(pulse.terminating);
  wire.set_leave_now(pulse.leave_now);
  wire.set_stops(pulse.stops);
  wire.set_members_idle_for_micros(absl::ToInt64Microseconds(pulse.members_idle_for));
}

void Put(const Break& break_off, Wire& message) {
  message.mutable_break_off()->set_round(break_off.round);
  message.mutable_break_off()->set_reason(break_off.reason);
}

void Put(const Parting& parting, Wire& message) {
  session::Put(parting.reason, *message.mutable_parting()->mutable_reason());
}

Parsed Parse(const Wire::Report& wire) {
  if (wire.kind() > Raw(Report::Kind::kEndStep)) return Bad("kind");
  if (wire.address().size() > kMaxAddressBytes) return Bad("address");
  if (wire.departure() > Raw(Departure::kError)) return Bad("departure");
  Report report = {.kind = static_cast<Report::Kind>(wire.kind()),
                   .skip = wire.skip(),
                   .spoilt = wire.spoilt(),
                   .leave_after_step = wire.leave_after_step(),
                   .writing = wire.writing(),
                   .stop = wire.stop(),
                   .wants_checkpoint = wire.wants_checkpoint(),
                   .reduced_gradient = wire.reduced_gradient(),
                   .departure = static_cast<Departure>(wire.departure()),
                   .total_steps = wire.total_steps(),
                   .address = wire.address(),
                   .damage = session::StatusFrom(wire.damage()),
                   .hash = wire.hash(),
                   .bytes = wire.bytes(),
                   .skipped_bytes = wire.skipped_bytes(),
                   .overwritten = wire.overwritten(),
                   .buffers = wire.buffers()};
  if (!wire.has_fault()) return report;
  const v1::MemberMessage::Fault& fault = wire.fault();
  if (!v1::MemberMessage::Fault::Kind_IsValid(fault.kind())) return Bad("fault");
  if (fault.peer() < 0 || fault.peer() >= kMaxRanks) return Bad("peer");
  report.fault = {.kind = static_cast<Fault::Kind>(fault.kind()), .reason = fault.reason()};
  if (fault.has_peer()) report.fault->peer = ReplicaId{fault.peer()};
  return report;
}

Parsed Parse(const Wire::Order& wire) {
  if (wire.kind() > Raw(Order::Kind::kEnd)) return Bad("kind");
  if (wire.outcome() > Raw(MemberMachine::Outcome::kRedo)) return Bad("outcome");
  if (wire.step() < 0 || wire.step() > kMaxSteps) return Bad("step");
  Order order = {.kind = static_cast<Order::Kind>(wire.kind()),
                 .step = wire.step(),
                 .tag = wire.tag(),
                 .position = wire.position(),
                 .round = wire.round(),
                 .addresses = {wire.addresses().begin(), wire.addresses().end()},
                 .outcome = static_cast<MemberMachine::Outcome>(wire.outcome()),
                 .end = session::StatusFrom(wire.end()),
                 .others_have_state = wire.others_have_state(),
                 .watches_gradients = wire.watches_gradients()};
  if (wire.job_finished()) {
    JobFinishedError(0).ForEachPayload(
        [&](absl::string_view key, const absl::Cord& value) { order.end.SetPayload(key, value); });
  }
  if (wire.left()) order.end = LeftError(order.step);
  if (order.kind != Order::Kind::kEnter) return order;

  MUSTER_ASSIGN_OR_RETURN(const std::optional<CoordinatorMessage> inner, Decode(wire.quorum()));
  const auto* announcement = inner ? std::get_if<Announcement>(&*inner) : nullptr;
  if (announcement == nullptr) return Bad("quorum");
  order.quorum = announcement->quorum;
  if (order.position < 0 || order.position >= std::ssize(order.quorum->members)) {
    return Bad("position");
  }
  return order;
}

}  // namespace

std::string SerializeCrewMessage(const CrewMessage& message) {
  Wire wire;
  std::visit([&](const auto& content) { Put(content, wire); }, message);
  return wire.SerializeAsString();
}

Parsed ParseCrewMessage(absl::string_view bytes) {
  Wire wire;
  if (!wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::InvalidArgumentError("it is malformed");
  }
  if (wire.has_report()) return Parse(wire.report());
  if (wire.has_order()) return Parse(wire.order());
  if (wire.has_pulse()) {
    const Wire::Pulse& pulse = wire.pulse();
    return Pulse{pulse.in_program(),
                 pulse.calls(),
                 pulse.leave_after_step(),
                 pulse.own_work(),
                 pulse.terminating(),
                 pulse.leave_now(),
                 pulse.stops(),
                 session::FromMicros(pulse.members_idle_for_micros())};
  }
  if (wire.has_break_off()) return Break{wire.break_off().round(), wire.break_off().reason()};
  if (wire.has_parting()) return Parting{session::StatusFrom(wire.parting().reason())};
  return std::nullopt;
}

}  // namespace muster
