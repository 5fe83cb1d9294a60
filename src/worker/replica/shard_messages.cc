#include "worker/replica/shard_messages.h"

#include <algorithm>
#include <functional>

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>

#include "muster/replica.h"
#include "muster/v1/shard.pb.h"
#include "rpc/codec/shared_tables.h"

namespace muster::tables {

void Table(Is<shard::EndStep> auto& end, auto& wire, Codec& codec) {
  MUSTER_FIELD(skip, end.skip);
  MUSTER_FIELD(links_failed, end.links_failed);
  MUSTER_FIELD(reduced_gradient, end.reduced_gradient);
}

void Table(Is<shard::Next> auto& next, auto& wire, Codec& codec) {
  MUSTER_FIELD(total_steps, next.total_steps);
  MUSTER_FIELD(resumes, next.resumes);
}

void Table(Is<shard::Call> auto& call, auto& wire, Codec& codec) {
  MUSTER_KIND(next, shard::Next, call.kind);
  MUSTER_KIND_MEMBER(leave, shard::Leave, departure, call.kind);
  MUSTER_KIND(end_step, shard::EndStep, call.kind);
  MUSTER_OPTIONAL(fault, call.fault);
  MUSTER_FIELD(leave_after_step, call.leave_after_step);
  MUSTER_FIELD(writing, call.writing);
  MUSTER_FIELD(stop, call.stop);
  MUSTER_FIELD(wants_checkpoint, call.wants_checkpoint);
  MUSTER_FIELD(irreversible, call.irreversible);
  codec.Require(wire.kind_case() != 0, "kind of call");
  codec.Require(wire.leave() <= Raw(Departure::kError), "departure");
}

void Table(Is<shard::Linked> auto& linked, auto& wire, Codec& codec) {
  MUSTER_OPTIONAL(fault, linked.fault);
}

void Table(Is<shard::Transferred> auto& transferred, auto& wire, Codec& codec) {
  MUSTER_OPTIONAL(fault, transferred.fault);
  MUSTER_FIELD(bytes, transferred.bytes);
  MUSTER_FIELD(skipped_bytes, transferred.skipped_bytes);
  MUSTER_FIELD(overwritten, transferred.overwritten);
}

// The first shard's own tells the rest.
void Table(Is<step_log::Attempt> auto& attempt, auto& wire, Codec& codec) {
  MUSTER_FIELD(step, attempt.step);
}

void Table(Is<shard::Followed> auto& followed, auto& wire, Codec& codec) {
  MUSTER_FIELD(error, followed.error);
  MUSTER_OPTIONAL(attempt, followed.attempt);
  MUSTER_FIELD(committed, followed.committed);
  MUSTER_FIELD(bytes, followed.bytes);
  MUSTER_FIELD(skipped_bytes, followed.skipped_bytes);
  MUSTER_FIELD(duration_micros, followed.duration);
  MUSTER_FIELD(overwritten, followed.overwritten);
  RequireStep(followed.committed, codec);
}

void Table(Is<shard::Follow> auto& follow, auto& wire, Codec& codec) {
  MUSTER_FIELD(kind, follow.kind);
  MUSTER_FIELD(wait_micros, follow.wait);
  MUSTER_FIELD(round, follow.round);
  MUSTER_FIELD(ticket, follow.ticket);
  MUSTER_FIELD(sources, follow.sources);
  codec.Require(follow.kind <= shard::Follow::Kind::kStop, "kind of following");
  codec.Require(follow.kind != shard::Follow::Kind::kFetch || !follow.sources.empty(),
                "list of sources");
  RequireSources(follow.sources, codec);
}

void Table(Is<shard::Transfer> auto& transfer, auto& wire, Codec& codec) {
  MUSTER_FIELD(excused, transfer.excused);
}

void Table(Is<shard::Enter> auto& enter, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, enter.quorum);
  MUSTER_FIELD(position, enter.position);
  MUSTER_FIELD(round, enter.round);
  MUSTER_FIELD(addresses, enter.addresses);
  codec.RequireWithin(enter.position, 0, std::ssize(enter.quorum->members) - 1, "position");
}

void Table(Is<shard::UseDisk> auto& use, auto& wire, Codec& codec) {
  MUSTER_FIELD(kind, use.kind);
  MUSTER_FIELD(step, use.id.step);
  MUSTER_FIELD(tag, use.id.tag);
  MUSTER_FIELD(place, use.place);
  MUSTER_FIELD(run, use.run);
  MUSTER_FIELD(writer, use.writer.index);
  MUSTER_FIELD(writers, use.writer.count);
  MUSTER_FIELD(attempt, use.attempt);
  codec.Require(
      use.writer.index >= 0 && use.writer.index < use.writer.count && use.writer.count <= kMaxRanks,
      "writer of a checkpoint");
  codec.Require(use.kind <= shard::UseDisk::Kind::kCheck, "use of the disk");
  RequireStep(use.id.step, codec);
}

void Table(Is<shard::BeginStep> auto& begin, auto& wire, Codec& codec) {
  MUSTER_FIELD(step, begin.step);
  MUSTER_FIELD(watches_gradients, begin.watches_gradients);
  MUSTER_FIELD(role, begin.role);
  MUSTER_FIELD(members, begin.members);
  MUSTER_FIELD(position, begin.position);
  MUSTER_FIELD(active, begin.shares.active);
  MUSTER_FIELD(costs, begin.shares.costs);
  MUSTER_FIELD(quorum, begin.quorum);
  MUSTER_FIELD(starts_quorum, begin.starts_quorum);
  MUSTER_FIELD(resumed, begin.resumed);
  MUSTER_FIELD(feeds, begin.feeds);
  RequireStep(begin.step, codec);
  codec.Require(begin.role <= shard::Role::kDeclined, "role");
  codec.RequireWithin(begin.shares.active, 1, begin.members, "number of active members");
  codec.RequireWithin(begin.position, 0, begin.members, "position");
  const auto& costs = begin.shares.costs;
  codec.Require(costs.empty() || std::ssize(costs) == begin.shares.active, "number of costs");
  for (const std::int64_t cost : costs)
    codec.RequireWithin(cost, Shares::kProbed, Shares::kMostCost, "cost");
}

void Table(Is<shard::End> auto& end, auto& wire, Codec& codec) {
  MUSTER_FIELD(status, end.status);
  MUSTER_FIELD(step, end.step);
  MUSTER_FIELD(others_have_state, end.others_have_state);
  RequireStep(end.step, codec);
  // A status travels without the payloads that mark these two.
  if constexpr (kIsConst<decltype(end)>) {
    wire.set_job_finished(IsJobFinishedError(end.status));
    wire.set_left(IsLeft(end.status));
  } else if (wire.job_finished() || wire.left()) {
    (wire.left() ? shard::LeftError(0) : JobFinishedError(0))
        .ForEachPayload(std::bind_front(&absl::Status::SetPayload, &end.status));
  }
}

void Table(Is<shard::Answer> auto& answer, auto& wire, Codec& codec) {
  MUSTER_KIND(begin_step, shard::BeginStep, answer);
  MUSTER_KIND(outcome, MemberMachine::Outcome, answer);
  MUSTER_KIND(end, shard::End, answer);
  codec.Require(wire.kind_case() != 0, "kind of answer");
  codec.Require(wire.outcome() <= Raw(MemberMachine::Outcome::kRedo), "outcome");
}

void Table(Is<shard::Command> auto& command, auto& wire, Codec& codec) {
  MUSTER_KIND(enter, shard::Enter, command);
  MUSTER_KIND(unlink, shard::Unlink, command);
  MUSTER_KIND(transfer, shard::Transfer, command);
  MUSTER_KIND(hash, shard::Hash, command);
  MUSTER_KIND(find_difference, shard::FindDifference, command);
  MUSTER_KIND(use_disk, shard::UseDisk, command);
  MUSTER_KIND(follow, shard::Follow, command);
  MUSTER_KIND_MEMBER(skipped, shard::Skipped, step, command);
  MUSTER_KIND(answer, shard::Answer, command);
  codec.Require(wire.kind_case() != 0, "kind of command");
}

void Table(Is<shard::Heartbeat> auto& heartbeat, auto& wire, Codec& codec) {
  MUSTER_FIELD(in_program, heartbeat.in_program);
  MUSTER_FIELD(calls, heartbeat.calls);
  MUSTER_FIELD(leave_after_step, heartbeat.leave_after_step);
  MUSTER_FIELD(own_work, heartbeat.own_work);
  MUSTER_FIELD(terminating, heartbeat.terminating);
  MUSTER_FIELD(leave_now, heartbeat.leave_now);
  MUSTER_FIELD(stops, heartbeat.stops);
  MUSTER_FIELD(members_idle_for_micros, heartbeat.members_idle_for);
  MUSTER_FIELD(wants_stack, heartbeat.wants_stack);
  MUSTER_FIELD(stack, Cut(heartbeat.stack, kMaxStackBytes));
}

void Table(Is<shard::LinksAborted> auto& aborted, auto& wire, Codec& codec) {
  MUSTER_FIELD(round, aborted.round);
  MUSTER_FIELD(reason, aborted.reason);
}

void Table(Is<shard::Message> auto& message, auto& wire, Codec& codec) {
  MUSTER_KIND_MEMBER(hello, shard::Hello, address, message);
  MUSTER_KIND(call, shard::Call, message);
  MUSTER_KIND(command, shard::Command, message);
  MUSTER_KIND(linked, shard::Linked, message);
  MUSTER_KIND(transferred, shard::Transferred, message);
  MUSTER_KIND_MEMBER(hashed, shard::Hashed, hash, message);
  MUSTER_KIND_MEMBER(difference, shard::Difference, buffers, message);
  MUSTER_KIND_MEMBER(disk, shard::DiskResult, error, message);
  MUSTER_KIND(followed, shard::Followed, message);
  MUSTER_KIND(heartbeat, shard::Heartbeat, message);
  MUSTER_KIND(links_aborted, shard::LinksAborted, message);
  MUSTER_KIND_MEMBER(goodbye, shard::Goodbye, reason, message);
  codec.Require(wire.kind_case() != 0, "kind of message");
  RequireAddress(wire.hello(), codec);
}

}  // namespace muster::tables

namespace muster {
namespace shard {
namespace {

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
             std::get<Next>(kind).total_steps != std::get<Next>(one.kind).total_steps ||
             std::get<Next>(kind).resumes != std::get<Next>(one.kind).resumes) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the ranks of a replica must make the same calls, but rank %d %s while the first %s", rank,
        Describe(one), Describe(*this)));
  }
  AddFault(fault, one.fault);
  leave_after_step |= one.leave_after_step;
  writing |= one.writing;
  stop |= one.stop;
  wants_checkpoint |= one.wants_checkpoint;
  irreversible |= one.irreversible;
  return absl::OkStatus();
}

void Linked::Add(const Linked& one) { AddFault(fault, one.fault); }

void Transferred::Add(const Transferred& one) {
  AddFault(fault, one.fault);
  bytes += one.bytes;
  skipped_bytes += one.skipped_bytes;
  overwritten |= one.overwritten;
}

void Followed::Add(const Followed& one) {
  error.Update(one.error);
  if (attempt && one.attempt && attempt->step != one.attempt->step)
    error.Update(absl::UnavailableError("its ranks were sent different steps"));
  if (!one.attempt) attempt.reset();
  committed = std::max(committed, one.committed);
  bytes += one.bytes;
  skipped_bytes += one.skipped_bytes;
  duration = std::max(duration, one.duration);
  overwritten |= one.overwritten;
}

std::string Serialize(const Message& message) { return tables::ToBytes<v1::ShardMessage>(message); }

absl::StatusOr<Message> Parse(absl::string_view bytes) {
  return tables::FromBytes<Message, v1::ShardMessage>(bytes);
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
