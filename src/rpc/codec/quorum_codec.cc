#include "rpc/codec/quorum_codec.h"

#include <algorithm>
#include <utility>

#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/shared_tables.h"

namespace muster::tables {
namespace {

void RequireHeartbeatTimeout(absl::Duration timeout, Codec& codec) {
  codec.Require(timeout >= absl::Milliseconds(1), "heartbeat timeout");
}

// The fields that say which replicas of a job are meant.
void ShapeTable(auto& value, auto& wire, Codec& codec) {
  MUSTER_FIELD(stage, value.stage);
  MUSTER_FIELD(ranks_per_replica, value.ranks_per_replica);
  codec.RequireWithin(value.stage, 0, kMaxStages - 1, "stage");
  codec.RequireWithin(value.ranks_per_replica, 0, kMaxRanks, "number of ranks per replica");
  if constexpr (!kIsConst<decltype(value)>)
    value.ranks_per_replica = std::max(value.ranks_per_replica, 1);
}

}  // namespace

void Table(Is<RegisterRequest> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(replica, request.replica);
  MUSTER_FIELD(incarnation, request.incarnation);
  MUSTER_FIELD(launch, request.launch);
  MUSTER_FIELD(world_size, request.world_size);
  MUSTER_FIELD(admission, request.admission);
  MUSTER_OPTIONAL(last_quorum, request.last_quorum);
  MUSTER_FIELD(name, Cut(request.name, kMaxNameBytes));
  MUSTER_FIELD(host, Cut(request.host, kMaxNameBytes));
  ShapeTable(request, wire, codec);
  codec.Require(request.incarnation != Incarnation{}, "incarnation");
  codec.Require(request.world_size > Raw(request.replica) && request.world_size <= kMaxRanks,
                "world size");
  codec.Require(request.admission <= kMaxCounter, "admission");
}

void Table(Is<Heartbeat> auto& heartbeat, auto& wire, Codec& codec) {
  MUSTER_FIELD(sent_at_micros, heartbeat.sent_at);
  MUSTER_OPTIONAL(version, heartbeat.version);
  MUSTER_FIELD(in_program, heartbeat.in_program);
  MUSTER_FIELD(calls, heartbeat.calls);
  MUSTER_FIELD(own_time_micros, heartbeat.own_time);
  MUSTER_FIELD(terminating, heartbeat.terminating);
  MUSTER_OPTIONAL(stop_step, heartbeat.stop_step);
  MUSTER_FIELD(cost, heartbeat.cost);
  MUSTER_FIELD(followed_step, heartbeat.followed_step);
  MUSTER_OPTIONAL(checkpoint_step, heartbeat.checkpoint_step);
  MUSTER_FIELD(checkpoint_age_micros, heartbeat.checkpoint_age);
  codec.RequireWithin(heartbeat.cost, 0, Shares::kMostCost, "cost");
  RequireStep(heartbeat.followed_step, codec);
  RequireStep(heartbeat.checkpoint_step, codec);
  codec.Require(heartbeat.checkpoint_age != absl::InfiniteDuration(), "age of a checkpoint");
  codec.Require(heartbeat.own_time != absl::InfiniteDuration(), "time of a step");
  RequireStep(heartbeat.stop_step, codec);
}

void Table(Is<Join> auto& join, auto& wire, Codec& codec) {
  MUSTER_FIELD(number, join.number);
  MUSTER_OPTIONAL(version, join.version);
  MUSTER_OPTIONAL(prepared, join.prepared);
  MUSTER_FIELD(address, join.address);
  MUSTER_FIELD(total_steps, join.total_steps);
  MUSTER_FIELD(leaving, join.leaving);
  MUSTER_FIELD(last_quorum, join.last_quorum);
  MUSTER_OPTIONAL(fault, join.fault);
  MUSTER_FIELD(change_agreed, join.change_agreed);
  MUSTER_FIELD(departure, join.departure);
  MUSTER_OPTIONAL(stop_step, join.stop_step);
  MUSTER_OPTIONAL(hash, join.hash);
  MUSTER_FIELD(can_hash, join.can_hash);
  MUSTER_FIELD(suspect, join.suspect);
  MUSTER_FIELD(stored, join.stored);
  MUSTER_FIELD(save_error, Cut(join.save_error));
  MUSTER_FIELD(reloaded, join.reloaded);
  MUSTER_FIELD(sought_final, join.sought_final);
  MUSTER_FIELD(mid_step, join.mid_step);
  MUSTER_FIELD(unfollowed, Cut(join.unfollowed));
  RequireAddress(join.address, codec);
  RequireStep(join.total_steps, codec);
  RequireStep(join.stop_step, codec);
  codec.Require(join.departure <= Departure::kError, "departure");
  codec.Require(join.stored <= Stored::kFailed, "state of the checkpoint");
}

void Table(Is<HealReport> auto& report, auto& wire, Codec& codec) {
  MUSTER_FIELD(bytes, report.bytes);
  MUSTER_FIELD(sources, report.sources);
  MUSTER_FIELD(duration_micros, report.duration);
  MUSTER_FIELD(skipped_bytes, report.skipped_bytes);
  codec.Require(report.duration != absl::InfiniteDuration(), "time of a transfer");
  codec.Require(report.skipped_bytes <= report.bytes, "number of skipped bytes");
}

void Table(Is<Goodbye> auto& goodbye, auto& wire, Codec& codec) {
  MUSTER_FIELD(reason, Cut(goodbye.reason));
}

void Table(Is<FirstShardAddress> auto& first_shard, auto& wire, Codec& codec) {
  MUSTER_FIELD(address, first_shard.address);
  RequireAddress(first_shard.address, codec);
}

void Table(Is<LookupRequest> auto& lookup, auto& wire, Codec& codec) {
  MUSTER_FIELD(first_rank, lookup.first_rank);
  ShapeTable(lookup, wire, codec);
}

void Table(Is<FollowRequest> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(number, request.number);
  MUSTER_FIELD(addresses, request.addresses);
  MUSTER_FIELD(sources, request.sources);
  for (const std::string& address : request.addresses) RequireAddress(address, codec);
  RequireSources(request.sources, codec);
}

void Table(Is<StackReport> auto& report, auto& wire, Codec& codec) {
  MUSTER_FIELD(shard, report.shard);
  MUSTER_FIELD(text, Cut(report.text, kMaxStackBytes));
  codec.RequireWithin(report.shard, 0, kMaxRanks - 1, "shard");
}

void Table(Is<MemberMessage> auto& message, auto& wire, Codec& codec) {
  MUSTER_KIND(registration, RegisterRequest, message);
  MUSTER_KIND(heartbeat, Heartbeat, message);
  MUSTER_KIND(join, Join, message);
  MUSTER_KIND(heal_report, HealReport, message);
  MUSTER_KIND(goodbye, Goodbye, message);
  MUSTER_KIND(first_shard_address, FirstShardAddress, message);
  MUSTER_KIND(lookup, LookupRequest, message);
  MUSTER_KIND(follow_request, FollowRequest, message);
  MUSTER_KIND(stack_report, StackReport, message);
  codec.Require(wire.kind_case() != 0, "kind of message");
}

void Table(Is<RegisterResponse> auto& response, auto& wire, Codec& codec) {
  MUSTER_FIELD(admission, response.admission);
  MUSTER_FIELD(heartbeat_timeout_micros, response.heartbeat_timeout);
  MUSTER_FIELD(lease_micros, response.lease);
  codec.Require(response.admission != 0, "admission");
  RequireHeartbeatTimeout(response.heartbeat_timeout, codec);
  codec.Require(response.lease > absl::ZeroDuration(), "lease");
}

void Table(Is<HeartbeatAck> auto& ack, auto& wire, Codec& codec) {
  MUSTER_FIELD(sent_at_micros, ack.sent_at);
  MUSTER_FIELD(idle_for_micros, ack.idle_for);
}

void Table(Is<RelayParent> auto& parent, auto& wire, Codec& codec) {
  MUSTER_FIELD(members, parent.members);
  MUSTER_FIELD(position, parent.position);
  MUSTER_FIELD(heals, parent.heals);
  MUSTER_FIELD(source, parent.source);
  MUSTER_FIELD(source_address, parent.source_address);
  codec.Require(parent.members <= kMaxRanks, "number of members");
  codec.Require(parent.position > 0 && parent.position < parent.members, "position");
  RequireAddress(parent.source_address, codec);
}

void Table(Is<Announcement> auto& announcement, auto& wire, Codec& codec) {
  MUSTER_FIELD(join_number, announcement.join_number);
  MUSTER_OPTIONAL(relay_parent, announcement.relay_parent);
  Table(announcement.quorum, wire, codec);
  const Quorum& quorum = *announcement.quorum;
  const std::optional<RelayParent>& parent = announcement.relay_parent;
  codec.Require(parent || !quorum.members.empty(), "list of sources");
  if (!parent) return;
  codec.Require(quorum.relayed && quorum.members.empty(), "relay parent");
  codec.RequireWithin(quorum.active, 0, parent->members, "number of active members");
}

void Table(Is<ChangeWanted> auto& change, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, change.quorum);
}

void Table(Is<Abort> auto& abort, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, abort.quorum);
  MUSTER_FIELD(reason, Cut(abort.reason));
}

void Table(Is<WaitNotice> auto& notice, auto& wire, Codec& codec) {
  MUSTER_FIELD(reason, Cut(notice.reason));
}

void Table(Is<Finish> auto& finish, auto& wire, Codec& codec) {
  MUSTER_FIELD(final_version, finish.final_version);
}

void Table(Is<Released> auto& released, auto& wire, Codec& codec) {
  MUSTER_FIELD(others_have_state, released.others_have_state);
  MUSTER_FIELD(outdated, released.outdated);
  MUSTER_OPTIONAL(newest, released.newest);
}

void Table(Is<LookupResponse> auto& response, auto& wire, Codec& codec) {
  MUSTER_FIELD(address, response.address);
  MUSTER_FIELD(incarnation, response.incarnation);
  MUSTER_FIELD(heartbeat_timeout_micros, response.heartbeat_timeout);
  RequireAddress(response.address, codec);
  codec.Require(response.incarnation != Incarnation{}, "incarnation");
  RequireHeartbeatTimeout(response.heartbeat_timeout, codec);
}

void Table(Is<DrainNotice> auto& notice, auto& wire, Codec& codec) {
  MUSTER_FIELD(at_once, notice.at_once);
}

void Table(Is<Request> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(join_number, request.join_number);
  MUSTER_FIELD(kind, request.kind);
  MUSTER_FIELD(version, request.version);
  MUSTER_FIELD(quorum, request.quorum);
  MUSTER_FIELD(turn, request.turn);
  codec.Require(request.kind <= Request::Kind::kLoadFinal, "kind of request");
  codec.RequireWithin(request.turn, 0, kMaxRanks - 1, "turn");
}

void Table(Is<FollowAnswer> auto& answer, auto& wire, Codec& codec) {
  MUSTER_FIELD(number, answer.number);
  MUSTER_FIELD(kind, answer.kind);
  MUSTER_FIELD(sources, answer.sources);
  MUSTER_FIELD(reason, Cut(answer.reason));
  codec.Require(answer.kind <= FollowAnswer::Kind::kAskAgain, "kind of answer");
  codec.Require((answer.kind == FollowAnswer::Kind::kFollow) != answer.sources.empty(),
                "list of sources");
  RequireSources(answer.sources, codec);
}

void Table(Is<FeedRequest> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, request.quorum);
  MUSTER_FIELD(serial, request.serial);
  MUSTER_FIELD(feeds, request.feeds);
  codec.Require(request.serial >= 0, "serial number");
}

void Table(Is<CoordinatorMessage> auto& message, auto& wire, Codec& codec) {
  MUSTER_KIND(register_response, RegisterResponse, message);
  MUSTER_KIND(heartbeat_ack, HeartbeatAck, message);
  MUSTER_KIND(announcement, Announcement, message);
  MUSTER_KIND(change_wanted, ChangeWanted, message);
  MUSTER_KIND(abort, Abort, message);
  MUSTER_KIND(wait_notice, WaitNotice, message);
  MUSTER_KIND(finish, Finish, message);
  MUSTER_KIND(released, Released, message);
  MUSTER_KIND(refusal, Refusal, message);
  MUSTER_KIND(lookup_response, LookupResponse, message);
  MUSTER_KIND(drain_notice, DrainNotice, message);
  MUSTER_KIND(request, Request, message);
  MUSTER_KIND(follow_answer, FollowAnswer, message);
  MUSTER_KIND(feed_request, FeedRequest, message);
  MUSTER_KIND(stack_request, StackRequest, message);
  codec.Require(wire.kind_case() != 0, "kind of message");
}

void Table(Is<DurableState::Member> auto& member, auto& wire, Codec& codec) {
  MUSTER_FIELD(replica, member.replica);
  MUSTER_FIELD(incarnation, member.incarnation);
  MUSTER_FIELD(launch, member.launch);
  MUSTER_FIELD(admission, member.admission);
  MUSTER_FIELD(dead, member.dead);
  if constexpr (!kIsConst<decltype(member)>)
    member.admission = std::min(member.admission, kMaxCounter);
}

void Table(Is<DurableState> auto& state, auto& wire, Codec& codec) {
  MUSTER_FIELD(expected_replicas, state.expected_replicas);
  MUSTER_OPTIONAL(quorum, state.quorum);
  MUSTER_FIELD(members, state.members);
  MUSTER_OPTIONAL(final_version, state.final_version);
  MUSTER_OPTIONAL(final_hash, state.final_hash);
  MUSTER_FIELD(later_stages, state.later_stages);
  ShapeTable(state, wire, codec);
  if (wire.has_failure() || !state.failure.ok()) {
    MUSTER_FIELD(failure, state.failure);
    codec.Require(wire.failure().code() > 0, "error code");
  }
  codec.RequireWithin(state.expected_replicas, 0, kMaxRanks, "world size");
  for (int last = 0; const DurableState& later : state.later_stages) {
    codec.Require(state.stage == 0 && std::exchange(last, later.stage) < later.stage, "stage");
  }
}

}  // namespace muster::tables

namespace muster {

v1::MemberMessage Encode(const MemberMessage& message) {
  return tables::ToWire<v1::MemberMessage>(message);
}

v1::CoordinatorMessage Encode(const CoordinatorMessage& message) {
  return tables::ToWire<v1::CoordinatorMessage>(message);
}

absl::StatusOr<MemberMessage> Decode(const v1::MemberMessage& wire) {
  return tables::FromWire<MemberMessage>(wire);
}

absl::StatusOr<CoordinatorMessage> Decode(const v1::CoordinatorMessage& wire) {
  return tables::FromWire<CoordinatorMessage>(wire);
}

absl::Cord Serialize(const MemberMessage& message) {
  return absl::Cord(tables::ToBytes<v1::MemberMessage>(message));
}

absl::StatusOr<CoordinatorMessage> ParseCoordinatorMessage(const std::string& bytes) {
  return tables::FromBytes<CoordinatorMessage, v1::CoordinatorMessage>(bytes);
}

std::string SerializeState(const DurableState& state) {
  return tables::ToBytes<v1::StoredState>(state);
}

absl::StatusOr<DurableState> ParseState(absl::string_view bytes) {
  auto state = tables::FromBytes<DurableState, v1::StoredState>(bytes);
  if (state.ok() && state->stage != 0)
    return absl::InvalidArgumentError("the stage is out of range");
  return state;
}

}  // namespace muster
