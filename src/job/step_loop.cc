#include "job/step_loop.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/acceptor.h"
#include "wire/grpc_support.h"

namespace muster {
namespace {

using Directive = MemberMachine::Directive;
using Outcome = MemberMachine::Outcome;

absl::Status CheckOptions(const Replica::Options& options) {
  if (options.initial_step < 0 || options.initial_step > kMaxSteps) {
    return absl::InvalidArgumentError(
        absl::StrFormat("initial_step is %d; it must be from 0 to 2^60", options.initial_step));
  }
  if (options.hash_interval < 0) {
    return absl::InvalidArgumentError("hash_interval must not be negative");
  }
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"connect_timeout", options.connect_timeout},
                                        {"collective_timeout", options.collective_timeout},
                                        {"quorum_timeout", options.quorum_timeout},
                                        {"coordinator_timeout", options.coordinator_timeout},
                                        {"shutdown_timeout", options.shutdown_timeout}}));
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

}  // namespace

// Marks the time that the program spends inside Muster, which the step timeout leaves out.
class StepLoop::LibraryCall {
 public:
  explicit LibraryCall(StepLoop& loop) : session_(*loop.session_) {
    session_.machine()->set_in_program(false);
  }
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall() { session_.machine()->set_in_program(true); }

 private:
  MemberSession& session_;
};

absl::StatusOr<std::unique_ptr<StepLoop>> StepLoop::Create(State state,
                                                           std::optional<StateCallbacks> callbacks,
                                                           const Replica::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckOptions(options));
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  state.insert(state.end(), options.buffers.begin(), options.buffers.end());
  MUSTER_ASSIGN_OR_RETURN(ReplicaState whole,
                          ReplicaState::Create(std::move(state), std::move(callbacks)));
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Venue> venue, VenueFor(options));
  std::unique_ptr<StepLoop> loop(new StepLoop(options, std::move(venue), std::move(whole)));
  MUSTER_RETURN_IF_ERROR(loop->Connect());
  return loop;
}

StepLoop::StepLoop(Replica::Options options, std::shared_ptr<const Venue> venue, ReplicaState state)
    : options_(std::move(options)),
      placement_(venue->placement()),
      token_(venue->settings().token),
      state_(std::move(state)),
      buffers_(options_.buffers),
      venue_(std::move(venue)) {}

StepLoop::~StepLoop() {
  if (session_) Abandon(absl::CancelledError("the program ended its loop")).IgnoreError();
}

absl::Status StepLoop::Connect() {
  // A listener that cannot be bound should fail before this process takes over its rank.
  if (options_.listener) {
    MUSTER_ASSIGN_OR_RETURN(listener_, Listener::Bind(*options_.listener));
  }
  session_.emplace(venue_->address(), venue_->credential(),
                   MemberMachine::Options{.replica = ReplicaId{placement_.rank},
                                          .incarnation = Incarnation{RandomId()},
                                          .launch = venue_->settings().launch,
                                          .world_size = placement_.world_size,
                                          .initial_step = options_.initial_step,
                                          .connect_timeout = venue_->Left(options_.connect_timeout),
                                          .quorum_timeout = options_.quorum_timeout});
  const absl::StatusOr<SocketAddress> coordinator = session_->Connect();
  if (!coordinator.ok()) return venue_->Explain(coordinator.status());
  if (!venue_->hosted_here() && venue_->LivesInARank()) {
    session_->LimitOutages(options_.coordinator_timeout, kHostedCoordinatorAdvice);
  }
  MUSTER_ASSIGN_OR_RETURN(peers_,
                          PeerAddresses::Create(venue_->settings(), coordinator->host_port()));
  if (!listener_) {
    MUSTER_ASSIGN_OR_RETURN(listener_, peers_->Listen());
  }
  listener_->acceptor().KeepFromChildren();
  session_->machine()->set_address(listener_->address());
  return absl::OkStatus();
}

absl::StatusOr<Step*> StepLoop::Next(std::int64_t total_steps) {
  if (left_) return absl::FailedPreconditionError("this replica has left the job");
  if (std::exchange(step_open_, false)) {
    return Abandon(absl::FailedPreconditionError(absl::StrFormat(
        "step %d was not ended: call Commit(), Skip() or Veto() on every attempt", step_.number_)));
  }
  if (total_steps < options_.initial_step || total_steps > kMaxSteps) {
    return Abandon(absl::InvalidArgumentError(
        absl::StrFormat("the number of steps is %d; it must be from the initial step, %d, to 2^60",
                        total_steps, options_.initial_step)));
  }
  if (total_steps_.value_or(total_steps) != total_steps) {
    return Abandon(absl::InvalidArgumentError(
        absl::StrFormat("the number of steps changed from %d to %d; a job has one end",
                        *total_steps_, total_steps)));
  }
  total_steps_ = total_steps;

  const LibraryCall call(*this);
  if (!AdvanceToStep()) {
    const absl::Status end = session_->machine()->end_status();
    // The program may now exit without destructors, so a hosted coordinator ends its work here.
    if (end.ok() || IsJobFinishedError(end)) venue_.reset();
    MUSTER_RETURN_IF_ERROR(end);
    return nullptr;
  }
  step_.members_ = links_->size();
  step_.member_index_ = links_->position();
  step_open_ = true;
  buffers_.Remember();
  return &step_;
}

absl::StatusOr<Replica::Handover> StepLoop::Leave() {
  if (std::exchange(step_open_, false)) buffers_.Restore();
  left_ = true;
  const LibraryCall call(*this);
  session_->machine()->RequestLeave();
  AdvanceToStep();
  const MemberSession::Access machine = session_->machine();
  MUSTER_RETURN_IF_ERROR(machine->end_status());
  return machine->others_have_state() ? Replica::Handover::kDone : Replica::Handover::kNotKnown;
}

absl::Status StepLoop::Abandon(absl::Status error) {
  step_open_ = false;
  links_.reset();
  session_->machine()->Abandon(error);
  return error;
}

bool StepLoop::AdvanceToStep() {
  while (true) {
    const Directive directive = AwaitDirective();
    if (directive == Directive::kEnd) return false;
    if (directive == Directive::kEnter) {
      Enter();
    } else if (std::exchange(skip_agreed_, false)) {
      Vote(/*skip=*/true);
    } else {
      return true;
    }
  }
}

Directive StepLoop::AwaitDirective() {
  MemberSession::Access machine = session_->machine();
  while (true) {
    const Directive directive = machine->Advance(MonotonicNow(), total_steps_.value_or(kMaxSteps));
    if (directive == Directive::kStep) {
      step_.number_ = machine->version()->step;
      return directive;
    }
    machine.Guard(nullptr);
    links_.reset();
    if (directive != Directive::kWait) return directive;
    machine.Wait();
  }
}

void StepLoop::Enter() {
  absl::StatusOr<std::shared_ptr<Cancellation>> cancellation = Cancellation::Create();
  std::shared_ptr<const Quorum> quorum;
  int position = 0;
  {
    MemberSession::Access machine = session_->machine();
    quorum = machine->quorum();
    position = machine->position();
    if (cancellation.ok()) machine.Guard(*cancellation);
  }
  if (quorum == nullptr) return;  // The job has just ended.

  const absl::Status error =
      cancellation.ok() ? LinkAndHeal(std::move(quorum), position, *std::move(cancellation))
                        : cancellation.status();
  if (error.ok()) {
    session_->machine()->Entered();
  } else {
    Fail(error);
  }
}

absl::Status StepLoop::LinkAndHeal(std::shared_ptr<const Quorum> quorum, int position,
                                   std::shared_ptr<Cancellation> cancellation) {
  const bool heals = quorum->members[position].heals;
  const bool skip = skip_wanted_ == quorum->header.base.step;
  MUSTER_ASSIGN_OR_RETURN(
      links_, QuorumLinks::Connect(
                  *listener_, {token_, options_.transport, options_.collective_timeout, &*peers_},
                  std::move(quorum), position, std::move(cancellation)));
  MUSTER_RETURN_IF_ERROR(heals ? Heal() : Serve());
  MUSTER_ASSIGN_OR_RETURN(skip_agreed_, links_->AwaitAll(state_.image().bytes(), skip));
  return absl::OkStatus();
}

absl::Status StepLoop::Heal() {
  HealReport report = {.sources = links_->Partners()};
  LogDebug(
      absl::StrFormat("rank %d: healing from %s", placement_.rank, HumanRanks(report.sources)));
  const absl::Time start = MonotonicNow();
  session_->machine()->BeginHeal();
  const absl::Status error = links_->FetchState(state_).status();
  // No other quorum would cure a state of the wrong layout.
  if (absl::IsFailedPrecondition(error)) return Abandon(error);
  MUSTER_RETURN_IF_ERROR(error);
  report.bytes = state_.image().bytes();
  if (absl::Status refusal = state_.Load(HumanRanks(report.sources)); !refusal.ok()) {
    return Abandon(std::move(refusal));
  }

  report.duration = MonotonicNow() - start;
  LogDebug(absl::StrFormat("rank %d: healed %s in %s", placement_.rank, HumanBytes(report.bytes),
                           HumanDuration(report.duration)));
  session_->machine()->Healed(MonotonicNow(), std::move(report));
  return absl::OkStatus();
}

absl::Status StepLoop::Serve() {
  if (!links_->anyone_heals()) return absl::OkStatus();
  // Even with nobody to serve, as the state's size tells how long to wait for the others.
  MUSTER_RETURN_IF_ERROR(Capture());
  return links_->ServeState(state_.image());
}

absl::Status StepLoop::Capture() {
  const absl::Status error = state_.Capture();
  return error.ok() ? error : Abandon(error);
}

absl::StatusOr<std::uint64_t> StepLoop::HashState() {
  MUSTER_RETURN_IF_ERROR(Capture());
  return state_.image().Hash();
}

void StepLoop::Allreduce(Array array, ReduceOp op) {
  if (!CheckOpen("Allreduce") || !links_) return;
  const LibraryCall call(*this);
  const absl::Status error = links_->communicator().Allreduce(array, op);
  if (!error.ok()) Fail(error);
}

bool StepLoop::Commit(bool skip) {
  if (!CheckOpen(skip ? "Skip" : "Commit")) return false;
  if (!buffers_.empty()) Allreduce(buffers_.Stage(step_.member_index_ == 0), ReduceOp::kSum);
  step_open_ = false;
  // Until the outcome is known, the state must be that of the last commit.
  buffers_.Restore();
  // After a failed reduction the program judged unspecified values, so its skip means nothing.
  if (!links_) return false;
  const LibraryCall call(*this);
  const Outcome outcome = Vote(skip);
  skip_wanted_ = skip && outcome == Outcome::kRedo ? std::optional(step_.number_) : std::nullopt;
  if (outcome == Outcome::kApply) buffers_.ApplyStaged();
  return outcome == Outcome::kApply;
}

void StepLoop::Veto(const std::string& reason) {
  if (!CheckOpen("Veto")) return;
  step_open_ = false;
  buffers_.Restore();
  // If the links have failed already, that is likely what the program objects to.
  if (links_) Fail(Fault{.kind = Fault::Kind::kVeto, .reason = reason});
}

Outcome StepLoop::Vote(bool skip) {
  const std::int64_t step = step_.number_;
  const bool hash_due = options_.hash_interval > 0 && links_->size() > 1 &&
                        ((step + 1) % options_.hash_interval == 0 || step + 1 == total_steps_);
  std::optional<std::uint64_t> state_hash;
  if (hash_due) {
    const absl::StatusOr<std::uint64_t> hash = HashState();
    if (!hash.ok()) return Outcome::kRedo;
    state_hash = *hash;
  }

  const auto vote = session_->machine()->Prepare(MonotonicNow(), skip);
  if (const absl::Status error = vote ? Tally(step, *vote, state_hash) : absl::OkStatus();
      !error.ok()) {
    Fail(error);
  }

  MemberSession::Access machine = session_->machine();
  if (machine->outcome() != Outcome::kApply && machine->outcome() != Outcome::kSkip) links_.reset();
  while (machine->outcome() == Outcome::kPending) machine.Wait();
  return machine->outcome();
}

absl::Status StepLoop::Tally(std::int64_t step, const MemberMachine::Vote& vote,
                             std::optional<std::uint64_t> state_hash) {
  MUSTER_ASSIGN_OR_RETURN(const QuorumLinks::Tally tally, links_->Vote(step, vote, state_hash));
  if (!tally.hashes_differ) {
    session_->machine()->HeardAllVotes(MonotonicNow(), tally.votes);
    return absl::OkStatus();
  }

  if (!state_hash) {
    MUSTER_ASSIGN_OR_RETURN(state_hash, HashState());
  }
  MUSTER_ASSIGN_OR_RETURN(const std::vector<ReplicaId> minority, links_->FindMinority(*state_hash));
  const bool in_minority = std::ranges::binary_search(minority, ReplicaId{placement_.rank});
  std::string reason = absl::StrFormat(
      "the state of %s differs from the others' before step %d; it must change only after a "
      "commit, and in the same way on every replica",
      HumanRanks(minority), step);
  if (in_minority) LogWarning(absl::StrFormat("rank %d heals, as %s", placement_.rank, reason));
  session_->machine()->FoundDivergence(in_minority, std::move(reason));
  return absl::OkStatus();
}

void StepLoop::Fail(const absl::Status& links_error) {
  if (IsInterrupted(links_error)) {
    Abandon(links_error).IgnoreError();
  } else {
    Fail(FaultOf(links_error));
  }
}

void StepLoop::Fail(Fault fault) {
  LogDebug(absl::StrFormat("rank %d leaves its quorum: %s", placement_.rank, fault.reason));
  links_.reset();
  session_->machine()->Fail(MonotonicNow(), std::move(fault));
}

bool StepLoop::CheckOpen(const char* call) {
  if (step_open_) return true;
  Abandon(absl::FailedPreconditionError(
              absl::StrFormat("%s() was called after step %d had ended", call, step_.number_)))
      .IgnoreError();
  return false;
}

}  // namespace muster
