#include "muster/replica.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/status.h"
#include "worker/replica/step_loop.h"

namespace muster {

std::ranges::iota_view<std::int64_t, std::int64_t> Step::Share(std::int64_t count) const {
  count = std::max<std::int64_t>(count, 0);
  const auto start = [&](int member) {
    const std::int64_t index = std::min(member, active_members_);
    return index * (count / active_members_) + std::min(index, count % active_members_);
  };
  return {start(member_index_), start(member_index_ + 1)};
}

void Step::Allreduce(Array array, ReduceOp op) { loop_.Allreduce(array, {.op = op}); }

void Step::Allreduce(Array array, const ReduceOptions& options) { loop_.Allreduce(array, options); }

void Step::StartAllreduce(Array array, const ReduceOptions& options) {
  loop_.StartAllreduce(array, options);
}

void Step::Wait() { loop_.Wait(); }

std::vector<std::vector<std::byte>> Step::AllgatherBytes(std::span<const std::byte> bytes) {
  return loop_.AllgatherBytes(bytes);
}

bool Step::failed() const { return loop_.failed(); }

std::shared_ptr<const Cancellation> Step::quorum_end() const { return quorum_end_; }

bool Step::Commit() { return loop_.Commit(/*skip=*/false); }

void Step::Skip() { loop_.Commit(/*skip=*/true); }

void Step::Veto(const std::string& reason) { loop_.Veto(reason); }

void Step::Stop() { loop_.Stop(); }

absl::StatusOr<Replica> Replica::Create(State state, const Options& options) {
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<StepLoop> loop,
                          StepLoop::Create(std::move(state), std::nullopt, options));
  return Replica(std::move(loop));
}

absl::StatusOr<Replica> Replica::CreateWithCallbacks(StateCallbacks state, const Options& options) {
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<StepLoop> loop,
                          StepLoop::Create({}, std::move(state), options));
  return Replica(std::move(loop));
}

absl::StatusOr<Replica> Replica::Create(State state) { return Create(std::move(state), {}); }

Replica::Replica(std::unique_ptr<StepLoop> loop) : loop_(std::move(loop)) {}
Replica::Replica(Replica&&) noexcept = default;
Replica& Replica::operator=(Replica&&) noexcept = default;
Replica::~Replica() = default;

int Replica::rank() const { return loop_->placement().rank; }

int Replica::world_size() const { return loop_->placement().world_size; }

int Replica::ranks_per_replica() const { return loop_->shard().count; }

int Replica::shard() const { return loop_->shard().index; }

absl::StatusOr<Step*> Replica::Next(std::int64_t total_steps) { return loop_->Next(total_steps); }

absl::Status Replica::Run(std::int64_t total_steps,
                          const std::function<absl::Status(Step&)>& body) {
  while (true) {
    MUSTER_ASSIGN_OR_RETURN(Step* const step, Next(total_steps));
    if (step == nullptr) return absl::OkStatus();
    absl::Status result = absl::AbortedError("an exception ended the step loop");
    const absl::Cleanup drop_out_on_failure = [&] {
      if (!result.ok()) loop_->Fail(result);
    };
    result = body(*step);
    MUSTER_RETURN_IF_ERROR(result);
  }
}

absl::StatusOr<Replica::Handover> Replica::Leave() { return loop_->Leave(); }

void Replica::LeaveAfterStep() { loop_->LeaveAfterStep(); }

absl::Status Replica::Break() { return loop_->Break(); }

void Replica::Fail(absl::Status reason) {
  reason.Update(absl::AbortedError("the program failed"));
  loop_->Fail(reason);
}

void Replica::Abandon(absl::Status reason) {
  if (reason.ok()) reason = absl::AbortedError("the program abandoned the replica");
  loop_->Abandon(reason);
}

bool IsJobFinished(const absl::Status& status) { return IsJobFinishedError(status); }

bool IsLeft(const absl::Status& status) { return IsLeftError(status); }

}  // namespace muster
