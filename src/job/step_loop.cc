#include "job/step_loop.h"

#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "job/follower.h"
#include "job/leader.h"
#include "wire/grpc_support.h"

namespace muster {
namespace {

absl::Status CheckOptions(const Replica::Options& options) {
  if (options.initial_step < 0 || options.initial_step > kMaxSteps) {
    return absl::InvalidArgumentError(
        absl::StrFormat("initial_step is %d; it must be from 0 to 2^60", options.initial_step));
  }
  if (options.hash_interval < 0) {
    return absl::InvalidArgumentError("hash_interval must not be negative");
  }
  if (options.checkpoint_every < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("checkpoint_every is %d; it must be at least 1", options.checkpoint_every));
  }
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"connect_timeout", options.connect_timeout},
                                        {"collective_timeout", options.collective_timeout},
                                        {"quorum_timeout", options.quorum_timeout},
                                        {"coordinator_timeout", options.coordinator_timeout},
                                        {"shutdown_timeout", options.shutdown_timeout},
                                        {"leave_timeout", options.leave_timeout}}));
  // A world of one opens nothing, but it does check MUSTER_TRANSPORT.
  return Communicator::Connect(nullptr, {.addresses = {""}, .transport = options.transport})
      .status();
}

absl::StatusOr<std::shared_ptr<const Venue>> VenueFor(const Replica::Options& options) {
  std::shared_ptr<const Venue> venue = CurrentJobVenue();
  if (!venue || (options.coordinator && options.coordinator != venue->placement().coordinator)) {
    return Venue::Open({.placement = {options.coordinator, options.rank, options.world_size},
                        .token = options.token,
                        .bind_address = options.bind_address,
                        .hosting = options.hosting,
                        .user = VenueUser::kReplica,
                        .timeout = options.connect_timeout,
                        .terms = {.shutdown_timeout = options.shutdown_timeout}});
  }
  const auto differs = [](const auto& given, const auto& own) { return given && *given != own; };
  if (differs(options.rank, venue->placement().rank) ||
      differs(options.world_size, venue->placement().world_size) ||
      differs(options.token, venue->settings().token)) {
    return absl::InvalidArgumentError(
        "the replica's rank, world_size or token differs from that of this process's Job; leave "
        "them unset, or give the replica a coordinator of its own");
  }
  return venue;
}

absl::StatusOr<Shard> ShardOf(const Replica::Options& options, const VenueSettings& settings) {
  const int count = options.ranks_per_replica.value_or(settings.ranks_per_replica);
  const Placement& placement = settings.placement;
  if (count < 1 || placement.world_size % count != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %d, which does not divide a world of %d ranks into whole replicas",
        options.ranks_per_replica ? "ranks_per_replica" : "MUSTER_RANKS_PER_REPLICA", count,
        placement.world_size));
  }
  return Shard{.index = placement.rank % count, .count = count};
}

}  // namespace

absl::StatusOr<std::unique_ptr<StepLoop>> StepLoop::Create(State state,
                                                           std::optional<StateCallbacks> callbacks,
                                                           const Replica::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckOptions(options));
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  state.insert(state.end(), options.buffers.begin(), options.buffers.end());
  MUSTER_ASSIGN_OR_RETURN(ReplicaState whole,
                          ReplicaState::Create(std::move(state), std::move(callbacks)));
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Venue> venue, VenueFor(options));
  MUSTER_ASSIGN_OR_RETURN(const Shard shard, ShardOf(options, venue->settings()));
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<ShardWorker> worker,
                          ShardWorker::Create(std::move(whole), options, venue->settings(), shard));

  std::unique_ptr<StepLoop> loop(new StepLoop(options, std::move(venue), std::move(worker)));
  Role::Context context = {loop->options_, *loop->worker_,
                           [self = loop.get()] { return self->WantsToLeave(); }};
  const auto start = shard.index == 0 ? LeaderRole::Start : FollowerRole::Start;
  MUSTER_ASSIGN_OR_RETURN(loop->role_, start(std::move(context), *loop->venue_));
  return loop;
}

StepLoop::StepLoop(Replica::Options options, std::shared_ptr<const Venue> venue,
                   std::unique_ptr<ShardWorker> worker)
    : options_(std::move(options)),
      placement_(venue->placement()),
      buffers_(options_.buffers),
      venue_(std::move(venue)),
      worker_(std::move(worker)) {}

StepLoop::~StepLoop() {
  if (role_) Abandon(absl::CancelledError("the program ended its loop")).IgnoreError();
}

absl::StatusOr<Step*> StepLoop::Next(std::int64_t total_steps) {
  if (left_) return absl::FailedPreconditionError("this replica has left the job");
  if (step_open_) {
    return Abandon(absl::FailedPreconditionError(absl::StrFormat(
        "step %d was not ended: call Commit(), Skip() or Veto() on every attempt", step_.number_)));
  }
  if (absl::Status error = CheckTotal(total_steps); !error.ok()) return Abandon(std::move(error));
  if (!total_steps_ && !end_ && options_.leave_on_sigterm) {
    termination_.emplace(options_.leave_timeout);
  }
  total_steps_ = total_steps;

  const Order answer = Call({.kind = Report::Kind::kNext, .total_steps = total_steps});
  if (answer.kind != Order::Kind::kStep) {
    if (IsLeftError(answer.end) && termination_ && TerminationDelay::pending()) {
      LogInfo(absl::StrFormat("rank %d has left the job at step %d, on SIGTERM", placement_.rank,
                              answer.step));
    }
    // The program may now exit without destructors, so a hosted coordinator ends its work here.
    if (answer.end.ok() || IsJobFinishedError(answer.end) || IsLeftError(answer.end)) {
      venue_.reset();
    }
    termination_.reset();
    MUSTER_RETURN_IF_ERROR(answer.end);
    return nullptr;
  }
  const QuorumLinks& links = worker_->links();
  step_.number_ = answer.step;
  step_.members_ = links.size();
  step_.active_members_ = links.active();
  step_.member_index_ = links.position();
  step_.quorum_ = links.generation();
  step_open_ = true;
  buffers_.Remember();
  return &step_;
}

absl::Status StepLoop::CheckTotal(std::int64_t total_steps) const {
  if (total_steps < options_.initial_step || total_steps > kMaxSteps) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the number of steps is %d; it must be from the initial step, %d, to 2^60",
                        total_steps, options_.initial_step));
  }
  if (total_steps_.value_or(total_steps) != total_steps) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the number of steps changed from %d to %d; a job has one end",
                        *total_steps_, total_steps));
  }
  return absl::OkStatus();
}

absl::StatusOr<Replica::Handover> StepLoop::Leave() {
  if (std::exchange(step_open_, false)) {
    worker_->Unlink();
    buffers_.Restore();
  }
  left_ = true;
  const Order answer = Call({.kind = Report::Kind::kLeave});
  termination_.reset();
  if (!IsLeftError(answer.end)) MUSTER_RETURN_IF_ERROR(answer.end);
  return answer.others_have_state ? Replica::Handover::kDone : Replica::Handover::kNotKnown;
}

absl::Status StepLoop::Abandon(absl::Status error) {
  if (!end_) {
    worker_->Unlink();
    End({.kind = Order::Kind::kEnd, .end = role_->Abandon(error)});
  }
  termination_.reset();
  return error;
}

bool StepLoop::WantsToLeave() const {
  return leave_wanted_ || (options_.leave_on_sigterm && TerminationDelay::pending());
}

Order StepLoop::Call(Report call) {
  if (end_) return *end_;
  const bool ends_step = call.kind == Report::Kind::kEndStep;
  const Order::Kind expected = ends_step ? Order::Kind::kOutcome : Order::Kind::kStep;
  call.leave_after_step = WantsToLeave();
  call.writing = worker_->writing();
  absl::StatusOr<Order> answer = role_->Call(std::move(call));
  if (answer.ok() && answer->kind == expected) return *std::move(answer);
  if (answer.ok() && answer->kind == Order::Kind::kEnd) {
    End(*std::move(answer));
  } else {
    Abandon(answer.ok() ? absl::DataLossError("this replica's leader answered another call")
                        : answer.status())
        .IgnoreError();
  }
  return *end_;
}

void StepLoop::End(Order end) {
  step_open_ = false;
  worker_->Unlink();
  end_ = std::move(end);
}

void StepLoop::OnLinks(const char* call, absl::FunctionRef<absl::Status(Communicator&)> body) {
  if (!CheckOpen(call) || failed()) return;
  role_->SetWaiting(true);
  absl::Status result = worker_->FinishStarted();
  if (result.ok()) result = body(worker_->links().communicator());
  role_->SetWaiting(false);
  if (absl::Status error = worker_->Absorb(result); !error.ok()) {
    Abandon(std::move(error)).IgnoreError();
  }
}

void StepLoop::Allreduce(Array array, const ReduceOptions& options) {
  OnLinks("Allreduce", [&](Communicator& links) { return links.Allreduce(array, options); });
}

void StepLoop::StartAllreduce(Array array, const ReduceOptions& options) {
  if (CheckOpen("StartAllreduce") && !failed()) worker_->StartAllreduce(array, options);
}

void StepLoop::Wait() {
  OnLinks("Wait", [](Communicator& /*links*/) { return absl::OkStatus(); });
}

std::vector<std::vector<std::byte>> StepLoop::AllgatherBytes(std::span<const std::byte> bytes) {
  std::vector<std::vector<std::byte>> all;
  OnLinks("AllgatherBytes", [&](Communicator& links) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(all, links.AllgatherBytes(bytes));
    return absl::OkStatus();
  });
  return all;
}

bool StepLoop::Commit(bool skip) {
  if (!CheckOpen(skip ? "Skip" : "Commit")) return false;
  if (worker_->has_started()) Wait();
  // A rank that does not skip may well have failed because another did so before the reductions.
  const bool spoilt = skip && failed();
  if (!buffers_.empty()) Allreduce(buffers_.Stage(step_.member_index_ == 0), {});
  const Order answer = EndStep({.skip = skip, .spoilt = spoilt});
  const bool apply =
      answer.kind == Order::Kind::kOutcome && answer.outcome == MemberMachine::Outcome::kApply;
  if (apply) buffers_.ApplyStaged();
  return apply;
}

void StepLoop::Veto(const std::string& reason) {
  if (!CheckOpen("Veto")) return;
  // If the links have failed already, that is likely what the program objects to.
  if (!failed()) worker_->Fail({.kind = Fault::Kind::kVeto, .reason = reason});
  EndStep({});
}

Order StepLoop::EndStep(Report call) {
  step_open_ = false;
  // Until the outcome is known, the state must be that of the last commit.
  buffers_.Restore();
  call.kind = Report::Kind::kEndStep;
  call.fault = worker_->TakeFault();
  return Call(std::move(call));
}

bool StepLoop::CheckOpen(const char* call) {
  if (step_open_) return true;
  Abandon(absl::FailedPreconditionError(
              absl::StrFormat("%s() was called after step %d had ended", call, step_.number_)))
      .IgnoreError();
  return false;
}

}  // namespace muster
