// The half of codec.h that writes.

#include <string>
#include <variant>

#include "base/limits.h"
#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {
namespace {

using FromMember = v1::MemberMessage;
using ToMember = v1::CoordinatorMessage;

std::string Cut(absl::string_view reason) { return std::string(reason.substr(0, kMaxReasonBytes)); }

void Write(const Version& version, v1::Version* wire) {
  wire->set_quorum(Raw(version.quorum));
  wire->set_step(version.step);
  wire->set_origin(version.origin);
  wire->set_skipped(version.skipped);
}

void Write(const QuorumHeader& header, v1::QuorumHeader* wire) {
  wire->set_id(Raw(header.id));
  wire->set_origin(header.origin);
  Write(header.base, wire->mutable_base());
  wire->set_total_steps(header.total_steps);
  if (header.stop_step) wire->set_stop_step(*header.stop_step);
  wire->set_run(header.run);
}

void Write(const absl::Status& error, v1::Error* wire) {
  wire->set_code(error.raw_code());
  // An error may quote a reason of full length.
  wire->set_message(std::string(error.message().substr(0, 2 * kMaxReasonBytes)));
}

void Write(const Greeting& greeting, FromMember& message) {
  FromMember::Greeting* wire = message.mutable_greeting();
  wire->set_replica(Raw(greeting.replica));
  wire->set_incarnation(Raw(greeting.incarnation));
  wire->set_launch(Raw(greeting.launch));
  wire->set_world_size(greeting.world_size);
  wire->set_admission(greeting.admission);
  if (greeting.last_quorum) Write(*greeting.last_quorum, wire->mutable_last_quorum());
  wire->set_ranks_per_replica(greeting.ranks_per_replica);
  wire->set_revision(greeting.revision);
  wire->set_name(greeting.name.substr(0, kMaxNameBytes));
  wire->set_host(greeting.host.substr(0, kMaxNameBytes));
  wire->set_stage(greeting.stage);
}

void Write(const Heartbeat& heartbeat, FromMember& message) {
  FromMember::Heartbeat* wire = message.mutable_heartbeat();
  wire->set_sent_at_micros(absl::ToUnixMicros(heartbeat.sent_at));
  if (heartbeat.version) Write(*heartbeat.version, wire->mutable_version());
  wire->set_in_program(heartbeat.in_program);
  wire->set_calls(heartbeat.calls);
  wire->set_own_time_micros(absl::ToInt64Microseconds(heartbeat.own_time));
  wire->set_terminating(heartbeat.terminating);
  if (heartbeat.stop_step) wire->set_stop_step(*heartbeat.stop_step);
}

void Write(const Join& join, FromMember& message) {
  FromMember::Join* wire = message.mutable_join();
  wire->set_number(join.number);
  if (join.version) Write(*join.version, wire->mutable_version());
  if (join.prepared) Write(*join.prepared, wire->mutable_prepared());
  wire->set_address(join.address);
  wire->set_total_steps(join.total_steps);
  wire->set_leaving(join.leaving);
  wire->set_last_quorum(Raw(join.last_quorum));
  wire->set_change_agreed(join.change_agreed);
  wire->set_departure(Raw(join.departure));
  if (join.stop_step) wire->set_stop_step(*join.stop_step);
  if (join.hash) wire->set_hash(*join.hash);
  wire->set_can_hash(join.can_hash);
  wire->set_suspect(join.suspect);
  wire->set_stored(Raw(join.stored));
  wire->set_save_error(Cut(join.save_error));
  wire->set_reloaded(Raw(join.reloaded));
  wire->set_sought_final(join.sought_final);
  if (!join.fault) return;
  FromMember::Fault* fault = wire->mutable_fault();
  fault->set_kind(static_cast<FromMember::Fault::Kind>(join.fault->kind));
  if (join.fault->peer) fault->set_peer(Raw(*join.fault->peer));
  fault->set_reason(Cut(join.fault->reason));
}

void Write(const HealReport& report, FromMember& message) {
  FromMember::HealReport* wire = message.mutable_heal_report();
  wire->set_bytes(report.bytes);
  for (const ReplicaId source : report.sources) wire->add_sources(Raw(source));
  wire->set_duration_micros(absl::ToInt64Microseconds(report.duration));
  wire->set_skipped_bytes(report.skipped_bytes);
}

void Write(const Goodbye& goodbye, FromMember& message) {
  message.mutable_goodbye()->set_reason(Cut(goodbye.reason));
}

void Write(const Whereabouts& whereabouts, FromMember& message) {
  message.mutable_whereabouts()->set_address(whereabouts.address);
}

void Write(const Inquiry& inquiry, FromMember& message) {
  message.mutable_inquiry()->set_leader(Raw(inquiry.leader));
  message.mutable_inquiry()->set_ranks_per_replica(inquiry.ranks_per_replica);
  message.mutable_inquiry()->set_stage(inquiry.stage);
}

void Write(const Welcome& welcome, ToMember& message) {
  ToMember::Welcome* wire = message.mutable_welcome();
  wire->set_admission(welcome.admission);
  wire->set_heartbeat_timeout_micros(absl::ToInt64Microseconds(welcome.heartbeat_timeout));
  if (welcome.lease != absl::InfiniteDuration()) {
    wire->set_lease_micros(absl::ToInt64Microseconds(welcome.lease));
  }
}

void Write(const HeartbeatAck& ack, ToMember& message) {
  message.mutable_heartbeat_ack()->set_sent_at_micros(absl::ToUnixMicros(ack.sent_at));
  message.mutable_heartbeat_ack()->set_idle_for_micros(absl::ToInt64Microseconds(ack.idle_for));
}

void Write(const Announcement& announcement, ToMember& message) {
  ToMember::Announcement* wire = message.mutable_announcement();
  wire->set_join_number(announcement.join_number);
  Write(announcement.quorum->header, wire->mutable_header());
  wire->set_transfer_only(announcement.quorum->transfer_only);
  wire->set_revision(announcement.quorum->revision);
  wire->set_active(announcement.quorum->active);
  for (const Quorum::Member& member : announcement.quorum->members) {
    ToMember::Announcement::Member* entry = wire->add_members();
    entry->set_replica(Raw(member.replica));
    entry->set_address(member.address);
    entry->set_heals(member.heals);
  }
  wire->set_relayed(announcement.quorum->relayed);
  if (!announcement.referral) return;
  ToMember::Announcement::Referral* referral = wire->mutable_referral();
  referral->set_members(announcement.referral->members);
  referral->set_position(announcement.referral->position);
  referral->set_heals(announcement.referral->heals);
  referral->set_source(Raw(announcement.referral->source));
  referral->set_source_address(announcement.referral->source_address);
}

void Write(const ChangeWanted& change, ToMember& message) {
  message.mutable_change_wanted()->set_quorum(Raw(change.quorum));
}

void Write(const Abort& abort, ToMember& message) {
  message.mutable_abort()->set_quorum(Raw(abort.quorum));
  message.mutable_abort()->set_reason(Cut(abort.reason));
}

void Write(const WaitNotice& notice, ToMember& message) {
  message.mutable_wait_notice()->set_reason(Cut(notice.reason));
}

void Write(const Finish& finish, ToMember& message) {
  Write(finish.final_version, message.mutable_finish()->mutable_final_version());
}

void Write(const Released& released, ToMember& message) {
  ToMember::Released* wire = message.mutable_released();
  wire->set_others_have_state(released.others_have_state);
  wire->set_outdated(released.outdated);
  if (released.newest) Write(*released.newest, wire->mutable_newest());
}

void Write(const Leader& leader, ToMember& message) {
  ToMember::Leader* wire = message.mutable_leader();
  wire->set_address(leader.address);
  wire->set_incarnation(Raw(leader.incarnation));
  wire->set_heartbeat_timeout_micros(absl::ToInt64Microseconds(leader.heartbeat_timeout));
}

void Write(const Dismissal& dismissal, ToMember& message) {
  message.mutable_dismissal()->set_at_once(dismissal.at_once);
}

void Write(const Request& request, ToMember& message) {
  ToMember::Request* wire = message.mutable_request();
  wire->set_join_number(request.join_number);
  wire->set_kind(Raw(request.kind));
  Write(request.version, wire->mutable_version());
  wire->set_quorum(Raw(request.quorum));
  wire->set_turn(request.turn);
}

void Write(const Refusal& refusal, ToMember& message) {
  Write(refusal.error, message.mutable_refusal());
}

void WriteStage(const DurableState& state, v1::StoredState& wire) {
  wire.set_stage(state.stage);
  if (state.final_hash) wire.set_final_hash(*state.final_hash);
  wire.set_expected_replicas(state.expected_replicas);
  wire.set_ranks_per_replica(state.ranks_per_replica);
  if (state.quorum) Write(*state.quorum, wire.mutable_quorum());
  if (state.final_version) Write(*state.final_version, wire.mutable_final_version());
  if (!state.failure.ok()) Write(state.failure, wire.mutable_failure());
  for (const DurableState::Member& member : state.members) {
    v1::StoredState::Member* entry = wire.add_members();
    entry->set_replica(Raw(member.replica));
    entry->set_incarnation(Raw(member.incarnation));
    entry->set_launch(Raw(member.launch));
    entry->set_admission(member.admission);
    entry->set_dead(member.dead);
  }
}

}  // namespace

v1::MemberMessage Encode(const MemberMessage& message) {
  FromMember wire;
  std::visit([&](const auto& content) { Write(content, wire); }, message);
  return wire;
}

v1::CoordinatorMessage Encode(const CoordinatorMessage& message) {
  ToMember wire;
  std::visit([&](const auto& content) { Write(content, wire); }, message);
  return wire;
}

std::string SerializeState(const DurableState& state) {
  v1::StoredState wire;
  WriteStage(state, wire);
  for (const DurableState& later : state.later_stages) WriteStage(later, *wire.add_later_stages());
  return wire.SerializeAsString();
}

}  // namespace muster
