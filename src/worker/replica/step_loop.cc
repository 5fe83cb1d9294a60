#include "worker/replica/step_loop.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/array_bytes.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/signals.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "state/checkpoint/file_store.h"

namespace muster {
namespace {

using Notice = local::Message::Kind;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);
// After a signal, a step that ends this soon is worth finishing.
constexpr absl::Duration kTimeToFinishStep = absl::Milliseconds(500);
constexpr absl::Duration kLongUpdate = absl::Seconds(3);
// A call that comes sooner after the share is one that precedes the work.
constexpr absl::Duration kLeastWarmUp = absl::Milliseconds(1);
// A look at the links costs a system call.
constexpr absl::Duration kTimeBetweenLooks = absl::Milliseconds(1);

}  // namespace

StepLoop::StepLoop(Replica::Options options, std::shared_ptr<const Bootstrap> bootstrap,
                   Stage stage, SupervisorLink& supervisor, bool has_default_folder)
    : options_(std::move(options)),
      placement_(bootstrap->placement()),
      stage_(std::move(stage)),
      supervisor_(supervisor),
      supervised_(bootstrap->settings().launch != LaunchId{}),
      has_default_folder_(has_default_folder),
      buffers_(options_.buffers),
      bootstrap_(std::move(bootstrap)) {}

StepLoop::~StepLoop() {
  if (role_) Fail(absl::CancelledError("the program ended its loop"));
}

absl::StatusOr<Step*> StepLoop::Next(std::int64_t total_steps) {
  const std::lock_guard lock(mutex_);
  if (left_) return absl::FailedPreconditionError("this replica has left the job");
  if (absl::Status error = CheckNext(total_steps); !error.ok()) {
    GiveUp(error);
    return error;
  }
  if (!total_steps_ && !end_) Begin();
  total_steps_ = total_steps;

  if (auto begin = Call<shard::BeginStep>({shard::Next{total_steps}})) Open(*std::move(begin));
  if (end_) {
    Close();
    MUSTER_RETURN_IF_ERROR(end_->status);
    return nullptr;
  }
  held_ = irreversible_;
  reduced_gradient_ = false;
  if (!irreversible_) buffers_.Remember();
  return this;
}

void StepLoop::Open(shard::BeginStep begin) {
  if (const absl::Status error = executor_->BeginAttempt(begin); !error.ok()) return GiveUp(error);
  attempt_ = std::move(begin);
  number_ = attempt_.step;
  members_ = attempt_.members;
  active_members_ = attempt_.shares.active;
  member_index_ = attempt_.position;
  learner_ = attempt_.role != shard::Role::kMember;
  spare_ = learner_ ? attempt_.role == shard::Role::kLearner : member_index_ >= active_members_;
  quorum_ = attempt_.quorum;
  quorum_end_ = executor_->attempt_end();
  step_open_ = true;
  failed_ = redone_ = discarded_ = has_result_ = needs_equal_shares_ = false;
  micro_batches_.reset();
  waited_ = {};
  kept_.Clear();
}

std::ranges::iota_view<std::int64_t, std::int64_t> StepLoop::Share(std::int64_t count) const {
  Shares::Range range;
  if (!learner_) range = attempt_.shares.Of(member_index_, count);
  if (attempt_.role == shard::Role::kWarmUp) range.end = std::clamp<std::int64_t>(count, 0, 1);
  if (!std::exchange(micro_batches_, range.end - range.begin)) work_began_ = MonotonicNow();
  return {range.begin, range.end};
}

bool StepLoop::leads() const { return !learner_ && member_index_ == attempt_.shares.lead(); }

absl::Duration StepLoop::WorkTime() const {
  return micro_batches_ ? MonotonicNow() - work_began_ - waited_ : absl::ZeroDuration();
}

bool StepLoop::failed() const {
  auto& self = const_cast<StepLoop&>(*this);  // NOLINT(*-const-cast): it only learns what is so.
  const std::unique_lock lock(self.mutex_, std::try_to_lock);
  // Members that act on a result must all get it, although the first of them may have left.
  if (!lock.owns_lock() || std::exchange(self.has_result_, false)) return failed_;
  return self.HasFailed();
}

// The ranks of a replica would not learn of it at the same point, and an irreversible step goes on.
bool StepLoop::HasFailed() {
  if (failed_ || !step_open_ || learner_ || irreversible_ || shard().count > 1) return failed_;
  if (quorum_end_->cancelled()) {
    NoteResult(quorum_end_->reason());
  } else if (const absl::Time now = MonotonicNow();
             now >= looked_at_ + kTimeBetweenLooks && members_ > 1 && !executor_->has_started()) {
    looked_at_ = now;
    NoteResult(executor_->links().communicator().CheckPeers());
  }
  return failed_;
}

void StepLoop::KeepInput(Array array) {
  const std::lock_guard lock(mutex_);
  if (!HasFailed() && members_ > 1) kept_.Add(BytesOf(array), WorkTime());
}

bool StepLoop::RestoreInputs() {
  const std::lock_guard lock(mutex_);
  OnLinks("Resume");
  return step_open_ && kept_.Restore(executor_->touched());
}

bool StepLoop::Resume() {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen("Resume") || learner_ || discarded_ || irreversible_) return false;
  if (!fault_) executor_->CloseLinks(fault_.emplace(Fault{.reason = "another rank has failed"}));
  const bool stop = std::exchange(stop_wanted_, false);
  EndStep({});
  auto begin = Call<shard::BeginStep>({shard::Next{*total_steps_, /*resumes=*/true}});
  if (!begin) return false;
  if (begin->role == shard::Role::kDeclined) {
    step_open_ = failed_ = discarded_ = true;
    return false;
  }
  Open(*std::move(begin));
  stop_wanted_ = stop;
  return !end_;
}

void StepLoop::Discard() {
  const std::lock_guard lock(mutex_);
  if (CheckOpen("Discard") && !failed_ && !learner_) failed_ = discarded_ = true;
}

void StepLoop::Preserve() {
  const std::lock_guard lock(mutex_);
  executor_->Detach();
}

absl::Status StepLoop::CheckNext(std::int64_t total_steps) {
  if (step_open_) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "step %d was not ended: call Commit(), Skip() or Veto() on every attempt", number_));
  }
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
  if (total_steps_ || end_) return absl::OkStatus();
  // The next trial of a sweep would otherwise go on from the checkpoint of the one that failed.
  const std::optional<std::uint64_t> failed_on = stage_.failed_on();
  if (!has_default_folder_ || !failed_on || failed_on == HashOwnState()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process's last loop ended in an error, and this replica has another state, so it may "
      "be a new try or the next stage. To go on to a next stage, catch the error inside the loop "
      "and stop the step; to try again, let the process fail, and it is restarted");
}

std::optional<std::uint64_t> StepLoop::HashOwnState() {
  executor_->ForgetCapture();
  const absl::StatusOr<shard::Hashed> report = executor_->Execute(shard::Hash{});
  return report.ok() ? std::optional(report->hash) : std::nullopt;
}

void StepLoop::Begin() {
  const bool saves = executor_->folder().has_value();
  if (options_.leave_on_sigterm) {
    signals_.emplace(SignalDelay::Options{
        .int_and_hup = saves, .runtime_handles_sigint = options_.runtime_handles_sigint});
  }
  if (saves) {
    supervisor_.Send({Notice::kFolder, 0, stage_.folder()});
    supervisor_.Send({Notice::kLoop, 1});
  }
  // The stage before may have been cut short, and nothing must be built on that.
  if (supervisor_.program_was_signalled()) leave_wanted_ = true;
  stage_.Begin();
  watcher_ = std::jthread([this](const std::stop_token& stop) { Watch(stop); });
}

absl::StatusOr<Replica::Handover> StepLoop::Leave() {
  const std::lock_guard lock(mutex_);
  left_ = true;
  if (step_open_) buffers_.Restore();
  Depart(Departure::kAsked);
  Close();
  if (!IsLeft(end_->status)) MUSTER_RETURN_IF_ERROR(end_->status);
  return end_->others_have_state ? Replica::Handover::kDone : Replica::Handover::kNotKnown;
}

void StepLoop::HoldState(bool held) {
  DelaySaves(held);
  if (held) Preserve();
}

void StepLoop::DelaySaves(bool delayed) {
  const std::lock_guard lock(mutex_);
  held_ = delayed || irreversible_;
}

void StepLoop::MarkIrreversible() {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen("MarkIrreversible")) return;
  // It could not go on from there. The coordinator has its next process heal as a member.
  if (learner_) return GiveUp(absl::AbortedError("a learner cannot take an irreversible step"));
  executor_->NoteIrreversible();
  held_ = irreversible_ = true;
  role_->MarkIrreversible();
}

void StepLoop::KeepAlive(absl::Duration duration) {
  alive_until_ = absl::ToUnixMicros(MonotonicNow() + duration);
  role_->NoteActivity();
}

absl::Status StepLoop::Break() {
  const std::lock_guard lock(mutex_);
  if (end_ || !total_steps_) return absl::OkStatus();
  if (step_open_) buffers_.Restore();
  Depart(Departure::kBreak);
  // The program goes on to its next stage, even if the others have not finished this one.
  if (IsLeft(end_->status)) {
    left_ = true;
    stage_.Finish(std::nullopt);
  }
  Close();
  return IsLeft(end_->status) ? absl::OkStatus() : end_->status;
}

void StepLoop::Fail(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  const bool in_loop = !end_ && total_steps_;
  if (in_loop && executor_->folder() && updating_ == 0) {
    if (step_open_) buffers_.Restore();
    role_->LeaveNow();
    Depart(Departure::kError, Fault{.reason = std::string(error.message())});
    end_->status = error;
  }
  GiveUp(error);
  // No later try may start from a half-done state, so that gets a hash which nothing matches.
  if (in_loop && has_default_folder_)
    stage_.NoteFailure(irreversible_ ? RandomId() : HashOwnState());
}

void StepLoop::Abandon(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  GiveUp(error);
}

void StepLoop::Depart(Departure departure, std::optional<Fault> fault) {
  if (irreversible_) {
    return GiveUp(absl::AbortedError(fault ? fault->reason : "it left an irreversible step"));
  }
  executor_->feeds().EndAll(absl::CancelledError("it has left its loop"));
  if (std::exchange(step_open_, false)) {
    executor_->Unlink();
    stop_wanted_ = false;
  }
  Call<shard::End>({shard::Leave{departure}, std::move(fault)});
}

void StepLoop::GiveUp(const absl::Status& error) {
  if (!end_) {
    executor_->Unlink();
    End({role_->Abandon(error)});
  }
  Close();
}

bool StepLoop::WantsToLeave() const {
  return leave_wanted_ || (options_.leave_on_sigterm && SignalDelay::pending() != 0);
}

template <typename Answer>
std::optional<Answer> StepLoop::Call(shard::Call call) {
  if (end_) return std::nullopt;
  call.leave_after_step = WantsToLeave();
  executor_->ForgetCapture();
  call.writing = executor_->writing();
  call.irreversible = irreversible_;
  call.stop = std::exchange(stop_wanted_, false);
  call.wants_checkpoint =
      std::exchange(checkpoint_signals_, CheckpointSignals()) != checkpoint_signals_;
  if (call.wants_checkpoint && !executor_->folder()) {
    LogWarning("SIGUSR1 asks for a checkpoint, but the replica has no checkpoint_dir");
  }
  updating_ = 0;
  const absl::StatusOr<shard::Answer> answer = role_->Call(std::move(call));
  if (!answer.ok()) {
    GiveUp(answer.status());
  } else if (const auto* end = std::get_if<shard::End>(&*answer)) {
    End(*end);
  } else if (const auto* expected = std::get_if<Answer>(&*answer)) {
    return *expected;
  } else {
    GiveUp(absl::DataLossError("this replica's first rank answered another call"));
  }
  return std::nullopt;
}

void StepLoop::End(shard::End end) {
  step_open_ = false;
  failed_ = true;
  executor_->Unlink();
  executor_->feeds().EndAll(absl::CancelledError("its loop has ended"));
  executor_->Detach();
  if (end.status.ok() && total_steps_) {
    std::optional<StopRecord> stop;
    // A program that ends its loop for a signal means to be resumed.
    if (end.step < *total_steps_ && !supervisor_.program_was_signalled()) {
      stop = {end.step, *total_steps_};
    }
    stage_.Finish(stop);
    // `muster run` removes the record once the program has come to its end.
    if (stop && supervised_ && executor_->folder()) stop->Write(stage_.folder()).IgnoreError();
    supervisor_.Send({Notice::kStage, 0, stage_.root()});
  }
  end_ = std::move(end);
}

// The last thing that a loop does, as a signal that it has put off may now end the process.
void StepLoop::Close() {
  const absl::Status& end = end_->status;
  if (const int signal = SignalDelay::pending(); signal != 0 && signals_ && IsLeft(end)) {
    LogInfo(absl::StrFormat("rank %d has left the job at step %d, on %s", placement_.rank,
                            end_->step, SignalName(signal)));
  }
  // The program may now exit without destructors, so a hosted coordinator ends its work here.
  if (end.ok() || IsJobFinishedError(end) || IsLeft(end)) bootstrap_.reset();
  if (watcher_.get_stop_token().stop_requested() || !watcher_.joinable()) return;
  supervisor_.Send({Notice::kLoop, 0});
  signals_.reset();
  watcher_.request_stop();
}

void StepLoop::Watch(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "muster-watch");
  std::jthread leaver;
  std::uint64_t progress = FileProgress();
  std::optional<absl::Time> asked_at;
  absl::Time moved_at = absl::InfinitePast();
  bool told_of_update = false;

  while (SleepUnlessStopped(stop, kWatchInterval)) {
    const absl::Time now = MonotonicNow();
    if (now < absl::FromUnixMicros(alive_until_)) role_->NoteActivity();
    if (std::exchange(progress, FileProgress()) != progress) {
      moved_at = now;
      role_->NoteProgress();
      supervisor_.Send({Notice::kProgress});
    }
    if (WantsToLeave()) role_->NoteLeaveWanted();
    const bool signalled = options_.leave_on_sigterm && SignalDelay::pending() != 0;
    if ((signalled || supervisor_.save_wanted()) && !asked_at) asked_at = now;
    if (signalled && now - std::max(*asked_at, moved_at) >= options_.leave_timeout) {
      SignalDelay::DeliverNow();
    }
    if (!executor_->folder()) continue;
    if (asked_at && now - *asked_at >= kTimeToFinishStep) role_->Terminate();
    if (leaver.joinable() || !role_->leaves_now()) continue;
    role_->LeaveNow();
    if (const std::int64_t step = updating_; step == 0) {
      if (!held_) leaver = std::jthread([this] { LeaveForProgram(); });
    } else if (signalled) {
      supervisor_.Send({Notice::kUnsaved, static_cast<std::uint64_t>(step)});
      if (now - *asked_at < kLongUpdate || std::exchange(told_of_update, true)) continue;
      LogWarning(absl::StrFormat(
          "rank %d can save step %d once its program asks for the next; until then the update may "
          "be half applied",
          placement_.rank, step));
    }
  }
}

// The state does not change before the commit, so it can be saved while the step computes.
void StepLoop::LeaveForProgram() {
  const std::lock_guard lock(mutex_);
  if (end_ || updating_ != 0 || held_) return;  // The program's next call does it.
  if (const absl::Status error = executor_->MoveBuffers(buffers_.remembered()); !error.ok()) return;
  Depart(Departure::kAsked);
  Close();
}

void StepLoop::OnLinks(const char* call, absl::FunctionRef<absl::Status()> body) {
  if (!CheckOpen(call) || failed_) return;
  const absl::Time began = micro_batches_ ? MonotonicNow() : absl::Time();
  const bool is_warm = attempt_.role == shard::Role::kWarmUp && WorkTime() >= kLeastWarmUp;
  role_->SetWaiting(true);
  absl::Status result = is_warm ? role_->NoteWarm() : executor_->FinishStarted();
  if (result.ok()) result = body();
  role_->SetWaiting(false);
  if (micro_batches_) waited_ += MonotonicNow() - began;
  has_result_ = true;
  NoteResult(result);
}

void StepLoop::NoteResult(const absl::Status& result) {
  failed_ = !result.ok();
  const absl::StatusOr<std::optional<Fault>> fault = executor_->CheckLinks(result);
  if (!fault.ok()) return GiveUp(fault.status());
  fault_ = *fault;
}

void StepLoop::NoteReduction(Array array, const ReduceOptions& options) {
  needs_equal_shares_ |= options.op == ReduceOp::kAverage;
  if (attempt_.watches_gradients && !reduced_gradient_ && step_open_) {
    reduced_gradient_ = executor_->LooksLikeGradient(array);
  }
}

void StepLoop::Allreduce(Array array, const ReduceOptions& options) {
  const std::lock_guard lock(mutex_);
  NoteReduction(array, options);
  OnLinks("Allreduce", [&] { return executor_->Allreduce(array, options); });
}

void StepLoop::StartAllreduce(Array array, const ReduceOptions& options) {
  if (learner_) return Allreduce(array, options);
  const std::lock_guard lock(mutex_);
  NoteReduction(array, options);
  if (CheckOpen("StartAllreduce") && !failed_) executor_->StartAllreduce(array, options);
}

void StepLoop::Wait() {
  const std::lock_guard lock(mutex_);
  OnLinks("Wait");
}

std::vector<std::vector<std::byte>> StepLoop::AllgatherBytes(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  std::vector<std::vector<std::byte>> all;
  OnLinks("AllgatherBytes", [&]() -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(all, executor_->AllgatherBytes(bytes));
    return absl::OkStatus();
  });
  return all;
}

bool StepLoop::Vote(bool skip) {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen(skip ? "Skip" : "Commit")) return false;
  if (attempt_.role == shard::Role::kWarmUp) failed_ = true;
  if (executor_->has_started()) OnLinks("Commit");
  // A rank that does not skip may well have failed because another did so before the reductions.
  const bool links_failed = skip && failed_;
  if (!buffers_.empty()) {
    const Array staged = buffers_.Stage(leads());
    OnLinks("Commit", [&] { return executor_->Allreduce(staged, {}); });
  }
  if (!EndStep({skip, links_failed, reduced_gradient_})) return false;
  updating_ = number_ + 1;
  buffers_.ApplyStaged();
  return true;
}

void StepLoop::Veto(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen("Veto")) return;
  // If the links have failed already, that is likely what the program objects to.
  if (!failed_)
    executor_->CloseLinks(fault_.emplace(Fault{.kind = Fault::Kind::kVeto, .reason = reason}));
  EndStep({});
}

void StepLoop::Stop() {
  const std::lock_guard lock(mutex_);
  stop_wanted_ = !redone_ && !learner_;
  if (stop_wanted_ && !step_open_ && !end_) role_->AnnounceStop();
}

bool StepLoop::EndStep(shard::EndStep end) {
  using enum MemberMachine::Outcome;
  step_open_ = false;
  // Kept work says nothing of a member's speed, and an average is right only for equal shares.
  end.micro_batches = attempt_.resumed || needs_equal_shares_ ? 0 : micro_batches_.value_or(0);
  end.work = WorkTime();
  executor_->Detach();
  // Until the outcome is known, the state must be that of the last commit, if it can be.
  if (!irreversible_) buffers_.Restore();
  if (discarded_) {
    stop_wanted_ = false;
    redone_ = true;
    return false;
  }
  const auto outcome = Call<MemberMachine::Outcome>({end, std::exchange(fault_, std::nullopt)});
  redone_ = outcome.value_or(kRedo) == kRedo;
  if (!redone_) executor_->NoteCommit(outcome == kSkip);
  if (irreversible_ && outcome == kSkip) buffers_.Restore();
  irreversible_ &= redone_;
  failed_ = !executor_->linked();
  return outcome == kApply;
}

bool StepLoop::CheckOpen(const char* call) {
  if (step_open_ || end_) return step_open_;
  GiveUp(absl::FailedPreconditionError(
      absl::StrFormat("%s() was called after step %d had ended", call, number_)));
  return false;
}

}  // namespace muster
