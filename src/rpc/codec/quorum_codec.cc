#include "rpc/codec/quorum_codec.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "muster/v1/coordinator.pb.h"
#include "protocol/quorum/counters.h"
#include "rpc/codec/fields.h"

namespace muster {
namespace {

using FromMember = v1::MemberMessage;
using ToMember = v1::CoordinatorMessage;

std::string Cut(absl::string_view reason) { return std::string(reason.substr(0, kMaxReasonBytes)); }

// Reads fields, and keeps the first that is out of range.
class Reader {
 public:
  template <typename T>
  absl::StatusOr<T> Result(T value) const {
    if (!error_.ok()) return error_;
    return value;
  }

  RegisterRequest Read(const FromMember::RegisterRequest& wire) {
    Require(wire.incarnation() != 0, "incarnation");
    Require(wire.world_size() > wire.replica() && wire.world_size() <= kMaxRanks, "world size");
    RegisterRequest registration = {.replica = Rank(wire.replica()),
                                    .incarnation = Incarnation{wire.incarnation()},
                                    .launch = LaunchId{wire.launch()},
                                    .world_size = wire.world_size(),
                                    .admission = Counter(wire.admission(), "admission"),
                                    .ranks_per_replica = RanksPerReplica(wire.ranks_per_replica()),
                                    .name = wire.name().substr(0, kMaxNameBytes),
                                    .host = wire.host().substr(0, kMaxNameBytes),
                                    .stage = Stage(wire.stage())};
    if (wire.has_last_quorum()) registration.last_quorum = Read(wire.last_quorum());
    return registration;
  }

  Heartbeat Read(const FromMember::Heartbeat& wire) {
    return {absl::FromUnixMicros(wire.sent_at_micros()),
            ReadIf(wire.has_version(), wire.version()),
            wire.in_program(),
            wire.calls(),
            absl::Microseconds(std::max<std::int64_t>(wire.own_time_micros(), 0)),
            wire.terminating(),
            wire.has_stop_step() ? std::optional(Steps(wire.stop_step())) : std::nullopt};
  }

  Join Read(const FromMember::Join& wire) {
    Join join = {.number = wire.number(),
                 .version = ReadIf(wire.has_version(), wire.version()),
                 .prepared = ReadIf(wire.has_prepared(), wire.prepared()),
                 .address = Address(wire.address()),
                 .total_steps = Steps(wire.total_steps()),
                 .leaving = wire.leaving(),
                 .last_quorum = QuorumId{wire.last_quorum()},
                 .change_agreed = wire.change_agreed(),
                 .departure = Enum(wire.departure(), Departure::kError, "departure"),
                 .can_hash = wire.can_hash(),
                 .suspect = wire.suspect(),
                 .stored = Enum(wire.stored(), Stored::kFailed, "state of the checkpoint"),
                 .save_error = Cut(wire.save_error()),
                 .reloaded = QuorumId{wire.reloaded()},
                 .sought_final = wire.sought_final()};
    if (wire.has_stop_step()) join.stop_step = Steps(wire.stop_step());
    if (wire.has_hash()) join.hash = wire.hash();
    if (!wire.has_fault()) return join;
    const FromMember::Fault& fault = wire.fault();
    join.fault = Fault{.kind = Enum(fault.kind(), Fault::Kind::kUnsound, "kind of fault"),
                       .reason = Cut(fault.reason())};
    if (fault.has_peer()) join.fault->peer = Rank(fault.peer());
    return join;
  }

  HealReport Read(const FromMember::HealReport& wire) {
    HealReport report = {.bytes = wire.bytes(),
                         .duration = absl::Microseconds(wire.duration_micros()),
                         .skipped_bytes = wire.skipped_bytes()};
    Require(report.skipped_bytes <= report.bytes, "number of skipped bytes");
    for (const int source : wire.sources()) report.sources.push_back(Rank(source));
    return report;
  }

  FirstShardAddress Read(const FromMember::FirstShardAddress& wire) {
    return {Address(wire.address())};
  }

  LookupRequest Read(const FromMember::LookupRequest& wire) {
    return {Rank(wire.first_rank()), RanksPerReplica(wire.ranks_per_replica()),
            Stage(wire.stage())};
  }

  RegisterResponse Read(const ToMember::RegisterResponse& wire) {
    Require(wire.admission() != 0, "admission");
    Require(wire.lease_micros() >= 0, "lease");
    return {wire.admission(), HeartbeatTimeout(wire.heartbeat_timeout_micros()),
            wire.lease_micros() == 0 ? absl::InfiniteDuration()
                                     : absl::Microseconds(wire.lease_micros())};
  }

  Announcement Read(const ToMember::Announcement& wire) {
    Quorum quorum = {.header = Read(wire.header()),
                     .transfer_only = wire.transfer_only(),
                     .active = wire.active(),
                     .relayed = wire.relayed()};
    const int members =
        wire.has_relay_parent() ? wire.relay_parent().members() : wire.members_size();
    Require(wire.active() >= 0 && wire.active() <= members, "number of active members");
    if (wire.has_relay_parent()) {
      Require(wire.relayed() && wire.members().empty(), "relay parent");
      return {wire.join_number(), std::make_shared<const Quorum>(quorum),
              Read(wire.relay_parent())};
    }
    for (const ToMember::Announcement::Member& member : wire.members()) {
      const ReplicaId replica = Rank(member.replica());
      Require(quorum.members.empty() || quorum.members.back().replica < replica, "member order");
      if (!error_.ok()) break;
      quorum.members.push_back({replica, Address(member.address()), member.heals()});
    }
    Require(!std::ranges::all_of(quorum.members, &Quorum::Member::heals), "list of sources");
    return {wire.join_number(), std::make_shared<const Quorum>(std::move(quorum))};
  }

  RelayParent Read(const ToMember::Announcement::RelayParent& wire) {
    Require(wire.members() <= kMaxRanks, "number of members");
    Require(wire.position() > 0 && wire.position() < wire.members(), "position");
    return {wire.members(), wire.position(), wire.heals(), Rank(wire.source()),
            Address(wire.source_address())};
  }

  Released Read(const ToMember::Released& wire) {
    return {wire.others_have_state(), wire.outdated(), ReadIf(wire.has_newest(), wire.newest())};
  }

  LookupResponse Read(const ToMember::LookupResponse& wire) {
    Require(wire.incarnation() != 0, "incarnation");
    return {Address(wire.address()), Incarnation{wire.incarnation()},
            HeartbeatTimeout(wire.heartbeat_timeout_micros())};
  }

  Request Read(const ToMember::Request& wire) {
    return {wire.join_number(), Enum(wire.kind(), Request::Kind::kLoadFinal, "kind of request"),
            Read(wire.version()), QuorumId{wire.quorum()}, Raw(Rank(wire.turn()))};
  }

  DurableState Read(const v1::StoredState& wire) {
    DurableState state = ReadStage(wire);
    Require(state.stage == 0, "stage");
    for (int last = 0; const v1::StoredState& later : wire.later_stages()) {
      const int stage = state.later_stages.emplace_back(ReadStage(later)).stage;
      Require(std::exchange(last, stage) < stage, "stage");
    }
    return state;
  }

  DurableState ReadStage(const v1::StoredState& wire) {
    Require(wire.expected_replicas() >= 0 && wire.expected_replicas() <= kMaxRanks, "world size");
    DurableState state = {.expected_replicas = wire.expected_replicas(),
                          .final_version = ReadIf(wire.has_final_version(), wire.final_version()),
                          .ranks_per_replica = RanksPerReplica(wire.ranks_per_replica()),
                          .stage = Stage(wire.stage())};
    if (wire.has_final_hash()) state.final_hash = wire.final_hash();
    if (wire.has_quorum()) state.quorum = Read(wire.quorum());
    if (wire.has_failure()) state.failure = Read(wire.failure());
    for (const v1::StoredState::Member& member : wire.members()) {
      state.members.push_back({Rank(member.replica()), Incarnation{member.incarnation()},
                               LaunchId{member.launch()}, std::min(member.admission(), kMaxCounter),
                               member.dead()});
    }
    return state;
  }

  Version Read(const v1::Version& wire) {
    return {QuorumId{Counter(wire.quorum(), "quorum id")}, Steps(wire.step()), wire.origin(),
            wire.skipped()};
  }

  QuorumHeader Read(const v1::QuorumHeader& wire) {
    Require(wire.id() != 0, "quorum id");
    return {QuorumId{Counter(wire.id(), "quorum id")},
            wire.origin(),
            Read(wire.base()),
            Steps(wire.total_steps()),
            wire.has_stop_step() ? std::optional(Steps(wire.stop_step())) : std::nullopt,
            wire.run()};
  }

  absl::Status Read(const v1::Error& wire) {
    Require(wire.code() > 0, "error code");
    return {static_cast<absl::StatusCode>(wire.code()), wire.message()};
  }

  void Require(bool in_range, const char* field) {
    if (in_range || !error_.ok()) return;
    error_ = absl::InvalidArgumentError(absl::StrFormat("the %s is out of range", field));
  }

 private:
  std::optional<Version> ReadIf(bool present, const v1::Version& wire) {
    return present ? std::optional(Read(wire)) : std::nullopt;
  }

  ReplicaId Rank(int rank) {
    Require(rank >= 0 && rank < kMaxRanks, "rank");
    return ReplicaId{rank};
  }

  int RanksPerReplica(int ranks) {
    Require(ranks >= 0 && ranks <= kMaxRanks, "number of ranks per replica");
    return std::max(ranks, 1);
  }

  int Stage(int stage) {
    Require(stage >= 0 && stage < kMaxStages, "stage");
    return stage;
  }

  template <typename T>
  T Enum(std::uint32_t value, T last, const char* field) {
    Require(value <= Raw(last), field);
    return static_cast<T>(std::min<std::uint32_t>(value, Raw(last)));
  }

  absl::Duration HeartbeatTimeout(std::int64_t micros) {
    Require(micros >= 1000, "heartbeat timeout");
    return absl::Microseconds(micros);
  }

  // These leave room to add one without overflow.
  std::int64_t Steps(std::int64_t steps) {
    Require(steps >= 0 && steps <= kMaxSteps, "step");
    return steps;
  }
  std::uint64_t Counter(std::uint64_t value, const char* field) {
    Require(value <= kMaxCounter, field);
    return value;
  }

  std::string Address(const std::string& address) {
    Require(address.size() <= kMaxAddressBytes, "length of an address");
    return address.substr(0, kMaxAddressBytes);
  }

  absl::Status error_;
};

MemberMessage ReadKind(Reader& reader, const FromMember& wire) {
  switch (wire.kind_case()) {
    case FromMember::kRegistration:
      return reader.Read(wire.registration());
    case FromMember::kHeartbeat:
      return reader.Read(wire.heartbeat());
    case FromMember::kJoin:
      return reader.Read(wire.join());
    case FromMember::kHealReport:
      return reader.Read(wire.heal_report());
    case FromMember::kGoodbye:
      return Goodbye{Cut(wire.goodbye().reason())};
    case FromMember::kFirstShardAddress:
      return reader.Read(wire.first_shard_address());
    case FromMember::kLookup:
      return reader.Read(wire.lookup());
    case FromMember::KIND_NOT_SET:
      break;
  }
  reader.Require(false, "kind of message");
  return {};
}

CoordinatorMessage ReadKind(Reader& reader, const ToMember& wire) {
  switch (wire.kind_case()) {
    case ToMember::kRegisterResponse:
      return reader.Read(wire.register_response());
    case ToMember::kHeartbeatAck:
      return HeartbeatAck{absl::FromUnixMicros(wire.heartbeat_ack().sent_at_micros()),
                          session::FromMicros(wire.heartbeat_ack().idle_for_micros())};
    case ToMember::kAnnouncement:
      return reader.Read(wire.announcement());
    case ToMember::kChangeWanted:
      return ChangeWanted{QuorumId{wire.change_wanted().quorum()}};
    case ToMember::kAbort:
      return Abort{QuorumId{wire.abort().quorum()}, Cut(wire.abort().reason())};
    case ToMember::kWaitNotice:
      return WaitNotice{Cut(wire.wait_notice().reason())};
    case ToMember::kFinish:
      return Finish{reader.Read(wire.finish().final_version())};
    case ToMember::kReleased:
      return reader.Read(wire.released());
    case ToMember::kRefusal:
      return Refusal{reader.Read(wire.refusal())};
    case ToMember::kLookupResponse:
      return reader.Read(wire.lookup_response());
    case ToMember::kDrainNotice:
      return DrainNotice{wire.drain_notice().at_once()};
    case ToMember::kRequest:
      return reader.Read(wire.request());
    case ToMember::KIND_NOT_SET:
      break;
  }
  reader.Require(false, "kind of message");
  return {};
}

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

void Write(const RegisterRequest& registration, FromMember& message) {
  FromMember::RegisterRequest* wire = message.mutable_registration();
  wire->set_replica(Raw(registration.replica));
  wire->set_incarnation(Raw(registration.incarnation));
  wire->set_launch(Raw(registration.launch));
  wire->set_world_size(registration.world_size);
  wire->set_admission(registration.admission);
  if (registration.last_quorum) Write(*registration.last_quorum, wire->mutable_last_quorum());
  wire->set_ranks_per_replica(registration.ranks_per_replica);
  wire->set_name(registration.name.substr(0, kMaxNameBytes));
  wire->set_host(registration.host.substr(0, kMaxNameBytes));
  wire->set_stage(registration.stage);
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

void Write(const FirstShardAddress& first_shard_address, FromMember& message) {
  message.mutable_first_shard_address()->set_address(first_shard_address.address);
}

void Write(const LookupRequest& lookup, FromMember& message) {
  message.mutable_lookup()->set_first_rank(Raw(lookup.first_rank));
  message.mutable_lookup()->set_ranks_per_replica(lookup.ranks_per_replica);
  message.mutable_lookup()->set_stage(lookup.stage);
}

void Write(const RegisterResponse& register_response, ToMember& message) {
  ToMember::RegisterResponse* wire = message.mutable_register_response();
  wire->set_admission(register_response.admission);
  wire->set_heartbeat_timeout_micros(
      absl::ToInt64Microseconds(register_response.heartbeat_timeout));
  if (register_response.lease != absl::InfiniteDuration()) {
    wire->set_lease_micros(absl::ToInt64Microseconds(register_response.lease));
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
  wire->set_active(announcement.quorum->active);
  for (const Quorum::Member& member : announcement.quorum->members) {
    ToMember::Announcement::Member* entry = wire->add_members();
    entry->set_replica(Raw(member.replica));
    entry->set_address(member.address);
    entry->set_heals(member.heals);
  }
  wire->set_relayed(announcement.quorum->relayed);
  if (!announcement.relay_parent) return;
  ToMember::Announcement::RelayParent* relay_parent = wire->mutable_relay_parent();
  relay_parent->set_members(announcement.relay_parent->members);
  relay_parent->set_position(announcement.relay_parent->position);
  relay_parent->set_heals(announcement.relay_parent->heals);
  relay_parent->set_source(Raw(announcement.relay_parent->source));
  relay_parent->set_source_address(announcement.relay_parent->source_address);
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

void Write(const LookupResponse& response, ToMember& message) {
  ToMember::LookupResponse* wire = message.mutable_lookup_response();
  wire->set_address(response.address);
  wire->set_incarnation(Raw(response.incarnation));
  wire->set_heartbeat_timeout_micros(absl::ToInt64Microseconds(response.heartbeat_timeout));
}

void Write(const DrainNotice& drain_notice, ToMember& message) {
  message.mutable_drain_notice()->set_at_once(drain_notice.at_once);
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

absl::StatusOr<MemberMessage> Decode(const v1::MemberMessage& wire) {
  Reader reader;
  return reader.Result(ReadKind(reader, wire));
}

absl::StatusOr<CoordinatorMessage> Decode(const v1::CoordinatorMessage& wire) {
  Reader reader;
  return reader.Result(ReadKind(reader, wire));
}

absl::StatusOr<DurableState> ParseState(absl::string_view bytes) {
  v1::StoredState wire;
  if (!wire.ParseFromString(std::string(bytes))) {
    return absl::InvalidArgumentError("its contents do not parse");
  }
  Reader reader;
  return reader.Result(reader.Read(wire));
}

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

absl::Cord Serialize(const MemberMessage& message) {
  return absl::Cord(Encode(message).SerializeAsString());
}

absl::StatusOr<CoordinatorMessage> ParseCoordinatorMessage(const std::string& bytes) {
  ToMember wire;
  if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("it is malformed");
  return Decode(wire);
}

std::string SerializeState(const DurableState& state) {
  v1::StoredState wire;
  WriteStage(state, wire);
  for (const DurableState& later : state.later_stages) WriteStage(later, *wire.add_later_stages());
  return wire.SerializeAsString();
}

}  // namespace muster
