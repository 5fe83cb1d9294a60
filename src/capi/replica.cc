#include "muster/replica.h"

#include <utility>

#include "base/interrupt.h"
#include "base/option_tables.h"
#include "capi/arguments.h"
#include "capi/call.h"

namespace capi = muster::capi;
using muster::Replica;
using muster::Step;

namespace {

struct Loop {
  Replica replica;
  Step* step = nullptr;  // The open attempt.
  Step* last = nullptr;  // The same, or the one that has ended since.
};

}  // namespace

struct muster_replica : capi::Handle<Loop> {};

namespace {

constexpr auto kFields = MUSTER_FIELDS(MUSTER_REPLICA_OPTIONS);

absl::StatusOr<muster::StateBuffer> ReadBuffer(const muster_buffer& buffer) {
  MUSTER_RETURN_IF_ERROR(capi::CheckNotNull(buffer.name != nullptr, "a buffer's name"));
  const auto array = capi::ArrayOf(buffer.data, buffer.count, buffer.type);
  const auto shape = capi::SpanOf("shape", buffer.shape, buffer.dimensions);
  MUSTER_RETURN_IF_ERROR(
      muster::WithContext(array.ok() ? shape.status() : array.status(), buffer.name));
  return muster::StateBuffer{buffer.name, *array, {shape->begin(), shape->end()}};
}

template <typename Wrapper, typename Body>
muster_code OnStep(Wrapper* replica, const Body& body) {
  return capi::On(replica, [&](auto& loop) -> absl::Status {
    if (loop.step == nullptr) return absl::FailedPreconditionError("no step is open");
    MUSTER_RETURN_IF_ERROR(body(*loop.step));
    return muster::PastInterrupt();  // A step's own calls return no error.
  });
}

Step& End(muster_replica* replica) { return *std::exchange(replica->object.step, nullptr); }

}  // namespace

void muster_replica_options_init(muster_replica_options* options, size_t size) {
  capi::InitOptions<Replica::Options>(options, size, kFields);
}

muster_code muster_replica_create(const muster_buffer* state, size_t count,
                                  const muster_replica_options* options, muster_replica** out) {
  return capi::Make(out, [&]() -> absl::StatusOr<Loop> {
    MUSTER_ASSIGN_OR_RETURN(auto own, capi::ReadOptions<Replica::Options>(options, kFields));
    MUSTER_ASSIGN_OR_RETURN(const auto buffers, capi::SpanOf("state", state, count));
    muster::State rest;
    for (const muster_buffer& buffer : buffers) {
      MUSTER_ASSIGN_OR_RETURN(muster::StateBuffer read, ReadBuffer(buffer));
      (buffer.changes_in_step != 0 ? own.buffers : rest).push_back(std::move(read));
    }
    MUSTER_ASSIGN_OR_RETURN(Replica replica, Replica::Create(std::move(rest), own));
    return Loop{std::move(replica)};
  });
}

int32_t muster_replica_rank(const muster_replica* replica) {
  return replica != nullptr ? replica->object.replica.rank() : -1;
}

int32_t muster_replica_world_size(const muster_replica* replica) {
  return replica != nullptr ? replica->object.replica.world_size() : -1;
}

int32_t muster_replica_ranks_per_replica(const muster_replica* replica) {
  return replica != nullptr ? replica->object.replica.ranks_per_replica() : -1;
}

muster_code muster_replica_next(muster_replica* replica, int64_t total_steps, int64_t* step) {
  return capi::On(replica, [&](Loop& loop) -> absl::Status {
    MUSTER_REQUIRE(step);
    const absl::StatusOr<Step*> next = loop.replica.Next(total_steps);
    loop.step = loop.last = next.value_or(nullptr);
    *step = loop.step != nullptr ? loop.step->number() : -1;
    return next.status();
  });
}

muster_code muster_step_members(const muster_replica* replica, int32_t* members,
                                int32_t* member_index) {
  return OnStep(replica, [&](const Step& step) -> absl::Status {
    MUSTER_REQUIRE(members);
    MUSTER_REQUIRE(member_index);
    *members = step.members();
    *member_index = step.member_index();
    return absl::OkStatus();
  });
}

muster_code muster_step_active_members(const muster_replica* replica, int32_t* active_members) {
  return OnStep(replica, [&](const Step& step) -> absl::Status {
    MUSTER_REQUIRE(active_members);
    *active_members = step.active_members();
    return absl::OkStatus();
  });
}

muster_code muster_step_learner(const muster_replica* replica, int32_t* learner) {
  return OnStep(replica, [&](const Step& step) -> absl::Status {
    MUSTER_REQUIRE(learner);
    *learner = step.learner() ? 1 : 0;
    return absl::OkStatus();
  });
}

muster_code muster_step_share(const muster_replica* replica, int64_t count, int64_t* begin,
                              int64_t* end) {
  return OnStep(replica, [&](const Step& step) -> absl::Status {
    MUSTER_REQUIRE(begin);
    MUSTER_REQUIRE(end);
    const auto share = step.Share(count);
    *begin = *share.begin();
    *end = *begin + static_cast<int64_t>(share.size());
    return absl::OkStatus();
  });
}

muster_code muster_step_allreduce(muster_replica* replica, void* data, size_t count, int32_t type,
                                  int32_t op) {
  return muster_step_allreduce_with(replica, data, count, type, op, 0);
}

muster_code muster_step_allreduce_with(muster_replica* replica, void* data, size_t count,
                                       int32_t type, int32_t op, uint32_t flags) {
  return OnStep(replica, [&](Step& step) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const muster::Array array, capi::ArrayOf(data, count, type));
    MUSTER_ASSIGN_OR_RETURN(const auto options, capi::OptionsOf(op, flags));
    if (!CanReduce(array.type)) return absl::InvalidArgumentError("the type must be a number's");
    step.Allreduce(array, options);
    return absl::OkStatus();
  });
}

muster_code muster_step_commit(muster_replica* replica, int* committed) {
  return OnStep(replica, [&](Step& /*step*/) -> absl::Status {
    MUSTER_REQUIRE(committed);
    *committed = End(replica).Commit() ? 1 : 0;
    return absl::OkStatus();
  });
}

muster_code muster_step_skip(muster_replica* replica) {
  return OnStep(replica, [&](Step& /*step*/) {
    End(replica).Skip();
    return absl::OkStatus();
  });
}

muster_code muster_step_veto(muster_replica* replica, const char* reason) {
  return OnStep(replica, [&](Step& /*step*/) -> absl::Status {
    MUSTER_REQUIRE(reason);
    End(replica).Veto(reason);
    return absl::OkStatus();
  });
}

muster_code muster_step_stop(muster_replica* replica) {
  return capi::On(replica, [&](Loop& loop) -> absl::Status {
    if (loop.last == nullptr) return absl::FailedPreconditionError("there is no step to stop at");
    loop.last->Stop();
    return absl::OkStatus();
  });
}

muster_code muster_replica_break(muster_replica* replica) {
  return capi::On(replica, [&](Loop& loop) {
    loop.step = nullptr;
    return loop.replica.Break();
  });
}

muster_code muster_replica_fail(muster_replica* replica, const char* reason) {
  return capi::On(replica, [&](Loop& loop) -> absl::Status {
    MUSTER_REQUIRE(reason);
    loop.step = nullptr;
    loop.replica.Fail(absl::AbortedError(reason));
    return absl::OkStatus();
  });
}

muster_code muster_replica_leave(muster_replica* replica, int* handed_over) {
  return capi::On(replica, [&](Loop& loop) -> absl::Status {
    MUSTER_REQUIRE(handed_over);
    loop.step = nullptr;
    MUSTER_ASSIGN_OR_RETURN(const Replica::Handover handover, loop.replica.Leave());
    *handed_over = handover == Replica::Handover::kDone ? 1 : 0;
    return absl::OkStatus();
  });
}

void muster_replica_leave_after_step(muster_replica* replica) {
  if (replica != nullptr) replica->object.replica.LeaveAfterStep();
}

muster_code muster_replica_abandon(muster_replica* replica, const char* reason) {
  return capi::On(replica, [&](Loop& loop) -> absl::Status {
    MUSTER_REQUIRE(reason);
    loop.step = nullptr;
    loop.replica.Abandon(absl::AbortedError(reason));
    return absl::OkStatus();
  });
}

void muster_replica_free(muster_replica* replica) { capi::Free(replica); }
