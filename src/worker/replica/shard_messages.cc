#include "worker/replica/shard_messages.h"

#include <algorithm>

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"
#include "muster/replica.h"
#include "muster/v1/shard.pb.h"
#include "rpc/codec/fields.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {
namespace shard {
namespace {

using Wire = v1::ShardMessage;

constexpr const char* kLeftPayload = "muster/left";

std::string Describe(const Call& call) {
  const auto* next = std::get_if<Next>(&call.kind);
  return next != nullptr ? absl::StrFormat("asks for the next of %d steps", next->total_steps)
                         : "ends a step";
}

// One rank's fault interrupts the others, and the later kinds say more of the cause.
void AddFault(std::optional<Fault>& all, const std::optional<Fault>& one) {
  if (one && (!all || one->kind > all->kind)) all = one;
}

void Put(const std::optional<Fault>& fault, Wire& wire) {
  if (fault) *wire.mutable_fault() = Encode(MemberMessage(Join{.fault = fault})).join().fault();
}

void Put(const Hello& hello, Wire& wire) { wire.set_hello(hello.address); }
void Put(const Next& next, Wire& wire) { wire.set_next(next.total_steps); }
void Put(const Leave& leave, Wire& wire) { wire.set_leave(Raw(leave.departure)); }
void Put(const Hashed& hashed, Wire& wire) { wire.set_hashed(hashed.hash); }
void Put(const Difference& difference, Wire& wire) { wire.set_difference(difference.buffers); }
void Put(const DiskResult& disk, Wire& wire) { session::Put(disk.error, *wire.mutable_disk()); }
void Put(const Goodbye& bye, Wire& wire) { session::Put(bye.reason, *wire.mutable_goodbye()); }
void Put(Unlink /*command*/, Wire& wire) { wire.mutable_unlink(); }
void Put(Transfer /*command*/, Wire& wire) { wire.mutable_transfer(); }
void Put(Hash /*command*/, Wire& wire) { wire.mutable_hash(); }
void Put(FindDifference /*command*/, Wire& wire) { wire.mutable_find_difference(); }
void Put(MemberMachine::Outcome outcome, Wire& wire) { wire.set_outcome(Raw(outcome)); }

void Put(const EndStep& end, Wire& message) {
  Wire::EndStep& wire = *message.mutable_end_step();
  wire.set_skip(end.skip);
  wire.set_links_failed(end.links_failed);
  wire.set_reduced_gradient(end.reduced_gradient);
}

void Put(const Call& call, Wire& message) {
  std::visit([&](const auto& kind) { Put(kind, message); }, call.kind);
  Put(call.fault, message);
  Wire::Call& wire = *message.mutable_call();
  wire.set_leave_after_step(call.leave_after_step);
  wire.set_writing(call.writing);
  wire.set_stop(call.stop);
  wire.set_wants_checkpoint(call.wants_checkpoint);
}

void Put(const Linked& linked, Wire& message) {
  Put(linked.fault, message);
  message.mutable_linked();
}

void Put(const Transferred& transferred, Wire& message) {
  Put(transferred.fault, message);
  Wire::Transferred& wire = *message.mutable_transferred();
  wire.set_bytes(transferred.bytes);
  wire.set_skipped_bytes(transferred.skipped_bytes);
  wire.set_overwritten(transferred.overwritten);
}

void Put(const Enter& enter, Wire& message) {
  Wire::Enter& wire = *message.mutable_enter();
  *wire.mutable_quorum() = Encode(CoordinatorMessage(Announcement{.quorum = enter.quorum}));
  wire.set_position(enter.position);
  wire.set_round(enter.round);
  for (const std::string& address : enter.addresses) wire.add_addresses(address);
}

void Put(const UseDisk& command, Wire& message) {
  Wire::UseDisk& wire = *message.mutable_use_disk();
  wire.set_kind(Raw(command.kind));
  message.set_step(command.id.step);
  wire.set_tag(command.id.tag);
  wire.set_place(command.place);
  wire.set_run(command.run);
}

void Put(const BeginStep& begin, Wire& message) {
  message.set_step(begin.step);
  message.mutable_begin_step()->set_watches_gradients(begin.watches_gradients);
}

void Put(const End& end, Wire& message) {
  message.set_step(end.step);
  Wire::End& wire = *message.mutable_end();
  session::Put(end.status, *wire.mutable_status());
  wire.set_job_finished(IsJobFinishedError(end.status));
  wire.set_left(IsLeft(end.status));
  wire.set_others_have_state(end.others_have_state);
}

void Put(const Heartbeat& heartbeat, Wire& message) {
  Wire::Heartbeat& wire = *message.mutable_heartbeat();
  wire.set_in_program(heartbeat.in_program);
  wire.set_calls(heartbeat.calls);
  wire.set_leave_after_step(heartbeat.leave_after_step);
  wire.set_own_work(heartbeat.own_work);
  wire.set_terminating(heartbeat.terminating);
  wire.set_leave_now(heartbeat.leave_now);
  wire.set_stops(heartbeat.stops);
  wire.set_members_idle_for_micros(absl::ToInt64Microseconds(heartbeat.members_idle_for));
}

void Put(const LinksAborted& aborted, Wire& message) {
  message.mutable_links_aborted()->set_round(aborted.round);
  message.mutable_links_aborted()->set_reason(aborted.reason);
}

template <typename... Kinds>
void Put(const std::variant<Kinds...>& message, Wire& wire) {
  std::visit([&](const auto& kind) { Put(kind, wire); }, message);
}

absl::Status Bad(const char* field) {
  return absl::InvalidArgumentError(absl::StrFormat("its %s is out of range", field));
}

// The fields of a kind that the message does not have are zero, which is in range.
absl::Status CheckRanges(const Wire& wire) {
  if (wire.step() < 0 || wire.step() > kMaxSteps) return Bad("step");
  if (!v1::MemberMessage::Fault::Kind_IsValid(wire.fault().kind())) return Bad("fault");
  if (wire.fault().peer() < 0 || wire.fault().peer() >= kMaxRanks) return Bad("peer");
  if (wire.hello().size() > kMaxAddressBytes) return Bad("address");
  if (wire.leave() > Raw(Departure::kError)) return Bad("departure");
  if (wire.use_disk().kind() > Raw(UseDisk::Kind::kRescue)) return Bad("kind");
  return wire.outcome() > Raw(MemberMachine::Outcome::kRedo) ? Bad("outcome") : absl::OkStatus();
}

std::optional<Fault> FaultIn(const Wire& message) {
  if (!message.has_fault()) return std::nullopt;
  const v1::MemberMessage::Fault& wire = message.fault();
  Fault fault = {.kind = static_cast<Fault::Kind>(wire.kind()), .reason = wire.reason()};
  if (wire.has_peer()) fault.peer = ReplicaId{wire.peer()};
  return fault;
}

Call CallIn(const Wire& message, const decltype(Call::kind)& kind) {
  const Wire::Call& wire = message.call();
  return {.kind = kind,
          .fault = FaultIn(message),
          .leave_after_step = wire.leave_after_step(),
          .writing = wire.writing(),
          .stop = wire.stop(),
          .wants_checkpoint = wire.wants_checkpoint()};
}

absl::StatusOr<Message> ParseEnter(const Wire::Enter& wire) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<CoordinatorMessage> inner, Decode(wire.quorum()));
  const auto* announcement = inner ? std::get_if<Announcement>(&*inner) : nullptr;
  if (announcement == nullptr) return Bad("quorum");
  if (wire.position() < 0 || wire.position() >= std::ssize(announcement->quorum->members)) {
    return Bad("position");
  }
  return Enter{announcement->quorum, wire.position(), wire.round(),
               std::vector<std::string>(wire.addresses().begin(), wire.addresses().end())};
}

End ParseEnd(const Wire::End& wire, std::int64_t step) {
  absl::Status status = wire.left() ? LeftError(step) : session::StatusFrom(wire.status());
  if (wire.job_finished()) {
    JobFinishedError(0).ForEachPayload(
        [&](absl::string_view key, const absl::Cord& value) { status.SetPayload(key, value); });
  }
  return {status, step, wire.others_have_state()};
}

}  // namespace

absl::Status Call::Add(const Call& one, int rank) {
  if (std::holds_alternative<Leave>(kind) || std::holds_alternative<Leave>(one.kind)) {
    // The others cannot go on without it. It is a break only if it is every rank's.
    const auto departure = [](const Call& call) {
      const auto* leave = std::get_if<Leave>(&call.kind);
      return leave != nullptr ? leave->departure : Departure::kAsked;
    };
    kind = Leave{std::max(departure(*this), departure(one))};
  } else if (auto* end = std::get_if<EndStep>(&kind);
             end != nullptr && kind.index() == one.kind.index()) {
    const auto& other = std::get<EndStep>(one.kind);
    end->skip |= other.skip;
    end->links_failed |= other.links_failed;
    end->reduced_gradient |= other.reduced_gradient;
  } else if (kind.index() != one.kind.index() ||
             std::get<Next>(kind).total_steps != std::get<Next>(one.kind).total_steps) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the ranks of a replica must make the same calls, but rank %d %s while the first %s", rank,
        Describe(one), Describe(*this)));
  }
  AddFault(fault, one.fault);
  leave_after_step |= one.leave_after_step;
  writing |= one.writing;
  stop |= one.stop;
  wants_checkpoint |= one.wants_checkpoint;
  return absl::OkStatus();
}

void Linked::Add(const Linked& one) { AddFault(fault, one.fault); }

void Transferred::Add(const Transferred& one) {
  AddFault(fault, one.fault);
  bytes += one.bytes;
  skipped_bytes += one.skipped_bytes;
  overwritten |= one.overwritten;
}

std::string Serialize(const Message& message) {
  Wire wire;
  Put(message, wire);
  return wire.SerializeAsString();
}

absl::StatusOr<Message> Parse(absl::string_view bytes) {
  Wire wire;
  if (!wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::InvalidArgumentError("it is malformed");
  }
  MUSTER_RETURN_IF_ERROR(CheckRanges(wire));
  if (wire.has_hello()) return Hello{wire.hello()};
  if (wire.has_next()) return CallIn(wire, Next{wire.next()});
  if (wire.has_leave()) return CallIn(wire, Leave{static_cast<Departure>(wire.leave())});
  if (const Wire::EndStep& end = wire.end_step(); wire.has_end_step()) {
    return CallIn(wire, EndStep{end.skip(), end.links_failed(), end.reduced_gradient()});
  }
  if (wire.has_enter()) return ParseEnter(wire.enter());
  if (wire.has_unlink()) return Unlink{};
  if (wire.has_transfer()) return Transfer{};
  if (wire.has_hash()) return Hash{};
  if (wire.has_find_difference()) return FindDifference{};
  if (const Wire::UseDisk& use = wire.use_disk(); wire.has_use_disk()) {
    const CheckpointId id = {wire.step(), use.tag()};
    return UseDisk{static_cast<UseDisk::Kind>(use.kind()), id, use.place(), use.run()};
  }
  if (wire.has_linked()) return Linked{FaultIn(wire)};
  if (const Wire::Transferred& done = wire.transferred(); wire.has_transferred()) {
    return Transferred{FaultIn(wire), done.bytes(), done.skipped_bytes(), done.overwritten()};
  }
  if (wire.has_hashed()) return Hashed{wire.hashed()};
  if (wire.has_difference()) return Difference{wire.difference()};
  if (wire.has_disk()) return DiskResult{session::StatusFrom(wire.disk())};
  if (wire.has_begin_step()) return BeginStep{wire.step(), wire.begin_step().watches_gradients()};
  if (wire.has_outcome()) return static_cast<MemberMachine::Outcome>(wire.outcome());
  if (wire.has_end()) return ParseEnd(wire.end(), wire.step());
  if (const Wire::Heartbeat& beat = wire.heartbeat(); wire.has_heartbeat()) {
    return Heartbeat{beat.in_program(),
                     beat.calls(),
                     beat.leave_after_step(),
                     beat.own_work(),
                     beat.terminating(),
                     beat.leave_now(),
                     beat.stops(),
                     session::FromMicros(beat.members_idle_for_micros())};
  }
  if (wire.has_links_aborted()) {
    return LinksAborted{wire.links_aborted().round(), wire.links_aborted().reason()};
  }
  if (wire.has_goodbye()) return Goodbye{session::StatusFrom(wire.goodbye())};
  return Bad("kind");
}

absl::Status LeftError(std::int64_t step) {
  absl::Status error = absl::CancelledError(
      absl::StrFormat("this replica was asked to leave the job, and did so at step %d", step));
  error.SetPayload(kLeftPayload, absl::Cord());
  return error;
}

}  // namespace shard

bool IsLeft(const absl::Status& status) {
  return status.GetPayload(shard::kLeftPayload).has_value();
}

}  // namespace muster
