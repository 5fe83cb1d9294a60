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

using Wire = v1::ShardMessage;
using Parsed = absl::StatusOr<std::optional<ShardMessage>>;

absl::Status Bad(const char* field) {
  return absl::InvalidArgumentError(absl::StrCat("its ", field, " is out of range"));
}

void Put(const ShardReport& report, Wire& message) {
  Wire::ShardReport& wire = *message.mutable_report();
  wire.set_kind(Raw(report.kind));
  if (report.fault) {
    *wire.mutable_fault() = Encode(MemberMessage(Join{.fault = report.fault})).join().fault();
  }
  wire.set_skip(report.skip);
  wire.set_links_failed(report.links_failed);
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

void Put(const ShardCommand& command, Wire& message) {
  Wire::ShardCommand& wire = *message.mutable_command();
  wire.set_kind(Raw(command.kind));
  wire.set_step(command.step);
  wire.set_tag(command.tag);
  if (command.quorum) {
    *wire.mutable_quorum() = Encode(CoordinatorMessage(Announcement{.quorum = command.quorum}));
  }
  wire.set_position(command.position);
  wire.set_round(command.round);
  for (const std::string& address : command.addresses) wire.add_addresses(address);
  wire.set_outcome(Raw(command.outcome));
  session::Put(command.end, *wire.mutable_end());
  wire.set_job_finished(IsJobFinishedError(command.end));
  wire.set_left(IsLeftError(command.end));
  wire.set_others_have_state(command.others_have_state);
  wire.set_watches_gradients(command.watches_gradients);
}

void Put(const ShardHeartbeat& heartbeat, Wire& message) {
  Wire::ShardHeartbeat& wire = *message.mutable_heartbeat();
  wire.set_in_program(heartbeat.in_program);
  wire.set_calls(heartbeat.calls);
  wire.set_leave_after_step(heartbeat.leave_after_step);
  wire.set_own_work(heartbeat.own_work);
  wire.set_terminating(heartbeat.terminating);
  wire.set_leave_now(heartbeat.leave_now);
  wire.set_stops(heartbeat.stops);
  wire.set_members_idle_for_micros(absl::ToInt64Microseconds(heartbeat.members_idle_for));
}

void Put(const LinksAborted& links_aborted, Wire& message) {
  message.mutable_links_aborted()->set_round(links_aborted.round);
  message.mutable_links_aborted()->set_reason(links_aborted.reason);
}

void Put(const ShardGoodbye& goodbye, Wire& message) {
  session::Put(goodbye.reason, *message.mutable_goodbye()->mutable_reason());
}

Parsed Parse(const Wire::ShardReport& wire) {
  if (wire.kind() > Raw(ShardReport::Kind::kEndStep)) return Bad("kind");
  if (wire.address().size() > kMaxAddressBytes) return Bad("address");
  if (wire.departure() > Raw(Departure::kError)) return Bad("departure");
  ShardReport report = {.kind = static_cast<ShardReport::Kind>(wire.kind()),
                        .skip = wire.skip(),
                        .links_failed = wire.links_failed(),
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

Parsed Parse(const Wire::ShardCommand& wire) {
  if (wire.kind() > Raw(ShardCommand::Kind::kEnd)) return Bad("kind");
  if (wire.outcome() > Raw(MemberMachine::Outcome::kRedo)) return Bad("outcome");
  if (wire.step() < 0 || wire.step() > kMaxSteps) return Bad("step");
  ShardCommand command = {.kind = static_cast<ShardCommand::Kind>(wire.kind()),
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
    JobFinishedError(0).ForEachPayload([&](absl::string_view key, const absl::Cord& value) {
      command.end.SetPayload(key, value);
    });
  }
  if (wire.left()) command.end = LeftError(command.step);
  if (command.kind != ShardCommand::Kind::kEnter) return command;

  MUSTER_ASSIGN_OR_RETURN(const std::optional<CoordinatorMessage> inner, Decode(wire.quorum()));
  const auto* announcement = inner ? std::get_if<Announcement>(&*inner) : nullptr;
  if (announcement == nullptr) return Bad("quorum");
  command.quorum = announcement->quorum;
  if (command.position < 0 || command.position >= std::ssize(command.quorum->members)) {
    return Bad("position");
  }
  return command;
}

}  // namespace

std::string SerializeShardMessage(const ShardMessage& message) {
  Wire wire;
  std::visit([&](const auto& content) { Put(content, wire); }, message);
  return wire.SerializeAsString();
}

Parsed ParseShardMessage(absl::string_view bytes) {
  Wire wire;
  if (!wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::InvalidArgumentError("it is malformed");
  }
  if (wire.has_report()) return Parse(wire.report());
  if (wire.has_command()) return Parse(wire.command());
  if (wire.has_heartbeat()) {
    const Wire::ShardHeartbeat& heartbeat = wire.heartbeat();
    return ShardHeartbeat{heartbeat.in_program(),
                          heartbeat.calls(),
                          heartbeat.leave_after_step(),
                          heartbeat.own_work(),
                          heartbeat.terminating(),
                          heartbeat.leave_now(),
                          heartbeat.stops(),
                          session::FromMicros(heartbeat.members_idle_for_micros())};
  }
  if (wire.has_links_aborted())
    return LinksAborted{wire.links_aborted().round(), wire.links_aborted().reason()};
  if (wire.has_goodbye()) return ShardGoodbye{session::StatusFrom(wire.goodbye().reason())};
  return std::nullopt;
}

}  // namespace muster
