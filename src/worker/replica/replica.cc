#include "muster/replica.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <thread>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/functional/function_ref.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/signals.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "coordinator/server/free_ports.h"
#include "rpc/grpc/grpc_support.h"
#include "state/checkpoint/files.h"
#include "state/step_buffers.h"
#include "worker/replica/shard_role.h"
#include "worker/replica/signal_delay.h"

namespace muster {
namespace {

using Notice = local::Message::Kind;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);
// After a signal, a step that ends this soon is worth finishing.
constexpr absl::Duration kTimeToFinishStep = absl::Milliseconds(500);
constexpr absl::Duration kLongUpdate = absl::Seconds(3);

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
                                        {"leave_timeout", options.leave_timeout},
                                        {"checkpoint_interval", options.checkpoint_interval}}));
  // A world of one opens nothing, but it does check MUSTER_TRANSPORT.
  return Communicator::Connect(nullptr, {.addresses = {""}, .transport = options.transport})
      .status();
}

absl::StatusOr<std::shared_ptr<const Bootstrap>> BootstrapFor(const Replica::Options& options) {
  std::shared_ptr<const Bootstrap> bootstrap = CurrentJobBootstrap();
  if (!bootstrap ||
      (options.coordinator && options.coordinator != bootstrap->placement().coordinator)) {
    return Bootstrap::Open({.placement = {options.coordinator, options.rank, options.world_size},
                            .token = options.token,
                            .bind_address = options.bind_address,
                            .hosting = options.hosting,
                            .user = BootstrapUser::kReplica,
                            .timeout = options.connect_timeout,
                            .hosted = {.shutdown_timeout = options.shutdown_timeout}});
  }
  const auto differs = [](const auto& given, const auto& own) { return given && *given != own; };
  if (differs(options.rank, bootstrap->placement().rank) ||
      differs(options.world_size, bootstrap->placement().world_size) ||
      differs(options.token, bootstrap->settings().token)) {
    return absl::InvalidArgumentError(
        "the replica's rank, world_size or token differs from that of this process's Job; leave "
        "them unset, or give the replica a coordinator of its own");
  }
  return bootstrap;
}

absl::StatusOr<Shard> ShardOf(const Replica::Options& options, const BootstrapConfig& settings) {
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

// Where a replica's checkpoints go.
struct CheckpointRoot {
  std::string path;         // Absolute. Empty for nowhere.
  bool is_default = false;  // It is the one that `muster run` has provided.
};

// The environment's word counts only for a replica that `follows_launcher`: it is meant for the
// job, and not for others that the program may run by itself.
absl::StatusOr<CheckpointRoot> ChooseCheckpointRoot(const Replica::Options& options,
                                                    bool follows_launcher, bool supervised) {
  const char* source = "checkpoint_dir";
  std::optional<std::string> given = options.checkpoint_dir;
  if (!given && follows_launcher) {
    given = GetEnv(source = "MUSTER_CHECKPOINT_DIR");
    if (given && absl::EqualsIgnoreCase(*given, "none")) return CheckpointRoot{};
  }
  const bool is_default = !given && supervised;
  if (is_default) given = GetEnv(source = "MUSTER_JOB_DIR");
  if (!given) return CheckpointRoot{};
  const absl::StatusOr<std::filesystem::path> path = ParseLocalPath(*given);
  MUSTER_RETURN_IF_ERROR(WithContext(path.status(), source));
  // So that "saved", "saved/" and "./saved" are known to be one.
  std::error_code error;
  const std::filesystem::path canonical = std::filesystem::weakly_canonical(*path / "", error);
  const std::filesystem::path& best = error ? *path : canonical;
  return CheckpointRoot{best.has_filename() ? best : best.parent_path(), is_default};
}

// A hang in either is the program's own. `role` is set before the first call.
void CountAsOwnWork(StateCallbacks& callbacks, const std::shared_ptr<ShardRole*>& role) {
  if (!callbacks.save || !callbacks.load) return;
  callbacks.save = [role, save = std::move(callbacks.save)] { return (*role)->DoOwnWork(save); };
  callbacks.load = [role, load = std::move(callbacks.load)](ReceivedState state) {
    return (*role)->DoOwnWork([&] { return load(std::move(state)); });
  };
}

}  // namespace

// Behind Replica, and each of its Steps in turn: checks the program's calls, and takes them to this
// rank's ShardRole. When the job is stopped in a long step, a thread of its own makes the last call
// in the program's place.
class StepLoop final : public Step {
 public:
  static absl::StatusOr<std::unique_ptr<StepLoop>> Create(State state,
                                                          std::optional<StateCallbacks> callbacks,
                                                          const Replica::Options& options);
  ~StepLoop() override;

  const Placement& placement() const { return placement_; }
  const Stage& stage() const { return stage_; }
  Shard shard() const { return executor_->shard(); }

  absl::StatusOr<Step*> Next(std::int64_t total_steps);
  absl::StatusOr<Replica::Handover> Leave();
  void LeaveAfterStep() { leave_wanted_ = true; }
  void KeepAlive(absl::Duration duration);
  absl::Status Break();
  void Fail(const absl::Status& error);
  void Abandon(const absl::Status& error);

  void Allreduce(Array array, const ReduceOptions& options) override;
  void StartAllreduce(Array array, const ReduceOptions& options) override;
  void Wait() override;
  std::vector<std::vector<std::byte>> AllgatherBytes(std::span<const std::byte> bytes) override;
  bool failed() const override { return failed_; }
  bool redone() const override { return redone_; }
  void HoldState(bool held) override;
  void MarkIrreversible() override;
  bool Commit() override { return Vote(/*skip=*/false); }
  void Skip() override { Vote(/*skip=*/true); }
  void Veto(const std::string& reason) override;
  void Stop() override;

 private:
  StepLoop(Replica::Options options, std::shared_ptr<const Bootstrap> bootstrap, Stage stage,
           SupervisorLink& supervisor, bool has_default_folder);

  bool Vote(bool skip);

  // The caller of these holds the lock.
  absl::Status CheckNext(std::int64_t total_steps);
  std::optional<std::uint64_t> HashOwnState();
  void Begin();
  // Empty once the loop has ended.
  template <typename Answer>
  std::optional<Answer> Call(shard::Call call);
  bool EndStep(const shard::EndStep& end);  // Returns whether to apply the update.
  void Depart(Departure departure, std::optional<Fault> fault = std::nullopt);
  void GiveUp(const absl::Status& error);
  void End(shard::End end);
  void Close();
  void OnLinks(const char* call, absl::FunctionRef<absl::Status(Communicator&)> body);
  void NoteReduction(Array array);
  // False, and the end of the loop, if no attempt is open.
  bool CheckOpen(const char* call);

  // On other threads.
  bool WantsToLeave() const;
  void Watch(const std::stop_token& stop);
  void LeaveForProgram();

  const Replica::Options options_;
  const Placement placement_;
  const Stage stage_;
  const SupervisorLink& supervisor_;
  const bool supervised_;
  const bool has_default_folder_;

  std::mutex mutex_;
  StepBuffers buffers_;
  std::optional<SignalDelay> signals_;          // May end the process, so it outlives the rest.
  std::shared_ptr<const Bootstrap> bootstrap_;  // Outlives the role, whose goodbye it may wait for.
  std::unique_ptr<ShardExecutor> executor_;
  std::unique_ptr<ShardRole> role_;

  bool step_open_ = false;
  std::optional<Fault> fault_;  // Why the open attempt cannot commit.
  bool redone_ = false;         // The last attempt did not count.
  bool irreversible_ = false;   // Through all of a step's attempts.
  bool stop_wanted_ = false;
  bool watches_gradients_ = false;
  bool reduced_gradient_ = false;
  bool left_ = false;
  std::uint64_t checkpoint_signals_ = CheckpointSignals();
  std::optional<std::int64_t> total_steps_;
  std::optional<shard::End> end_;

  std::atomic<bool> leave_wanted_ = false;
  std::atomic<bool> failed_ = true;
  std::atomic<bool> held_ = false;
  // The step whose update the program may be in the middle of, counted from one. Otherwise zero.
  std::atomic<std::int64_t> updating_ = 0;
  std::atomic<std::int64_t> alive_until_ = 0;  // In microseconds of MonotonicNow().
  std::jthread watcher_;
};

absl::StatusOr<std::unique_ptr<StepLoop>> StepLoop::Create(State state,
                                                           std::optional<StateCallbacks> callbacks,
                                                           const Replica::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckOptions(options));
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  state.insert(state.end(), options.buffers.begin(), options.buffers.end());
  const auto role = std::make_shared<ShardRole*>();
  if (callbacks) CountAsOwnWork(*callbacks, role);
  // A mistake in the state should show at once, and not after a wait for the coordinator.
  MUSTER_ASSIGN_OR_RETURN(ReplicaState whole,
                          ReplicaState::Create(std::move(state), std::move(callbacks)));
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Bootstrap> bootstrap, BootstrapFor(options));
  const BootstrapConfig& settings = bootstrap->settings();
  MUSTER_ASSIGN_OR_RETURN(const Shard shard, ShardOf(options, settings));

  // A worker of `muster run` may also train something by itself, with a coordinator of its own.
  const bool aside = settings.launch != LaunchId{} && options.coordinator &&
                     options.coordinator != GetEnv("MUSTER_COORDINATOR");
  const LaunchId launch = aside ? LaunchId{} : settings.launch;
  MUSTER_ASSIGN_OR_RETURN(const CheckpointRoot root,
                          ChooseCheckpointRoot(options, !aside, launch != LaunchId{}));
  SupervisorLink& supervisor = SupervisorLink::Open(launch);
  MUSTER_RETURN_IF_ERROR(supervisor.refusal());
  const int turn = settings.addresses.empty() ? 0 : TimesTakenAsFree(settings.addresses[0].port);
  const std::string job = absl::StrCat(settings.placement.coordinator.value_or(""), " ", turn, " ",
                                       settings.placement.rank, " ", settings.token);
  MUSTER_ASSIGN_OR_RETURN(Stage stage, Stage::Take(job, root.path, supervisor.earlier_stages()));

  std::unique_ptr<StepLoop> loop(
      new StepLoop(options, bootstrap, std::move(stage), supervisor, root.is_default));
  MUSTER_ASSIGN_OR_RETURN(loop->executor_, ShardExecutor::Create(std::move(whole), options,
                                                                 settings, shard, loop->stage_));
  CountCheckpointSignals();
  ShardRole::Context context = {
      loop->options_, *loop->executor_, [self = loop.get()] { return self->WantsToLeave(); },
      loop->stage_,   supervisor,       root.is_default};
  const auto start = shard.index == 0 ? StartFirstShard : StartOtherShard;
  MUSTER_ASSIGN_OR_RETURN(loop->role_, start(std::move(context), *bootstrap));
  *role = loop->role_.get();
  return loop;
}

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

  const auto begin = Call<shard::BeginStep>({shard::Next{total_steps}});
  if (!begin) {
    Close();
    MUSTER_RETURN_IF_ERROR(end_->status);
    return nullptr;
  }
  const QuorumLinks& links = executor_->links();
  number_ = begin->step;
  members_ = links.size();
  active_members_ = links.active();
  member_index_ = links.position();
  quorum_ = links.generation();
  quorum_end_ = links.cancellation();
  step_open_ = true;
  held_ = irreversible_;
  failed_ = redone_ = reduced_gradient_ = false;
  watches_gradients_ = begin->watches_gradients;
  if (!irreversible_) buffers_.Remember();
  return this;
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
  const std::lock_guard lock(mutex_);
  held_ = held || irreversible_;
}

void StepLoop::MarkIrreversible() {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen("MarkIrreversible")) return;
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
  call.writing = executor_->writing();
  call.irreversible = irreversible_;
  call.stop = std::exchange(stop_wanted_, false);
  call.wants_checkpoint =
      std::exchange(checkpoint_signals_, CheckpointSignals()) != checkpoint_signals_;
  if (call.wants_checkpoint && !executor_->folder()) {
    LogWarning("SIGUSR1 asks for a checkpoint, but the replica has no checkpoint_dir");
  }
  updating_ = 0;
  executor_->ForgetCapture();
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

void StepLoop::OnLinks(const char* call, absl::FunctionRef<absl::Status(Communicator&)> body) {
  if (!CheckOpen(call) || failed()) return;
  role_->SetWaiting(true);
  absl::Status result = executor_->FinishStarted();
  if (result.ok()) result = body(executor_->links().communicator());
  role_->SetWaiting(false);
  failed_ = !result.ok();
  const absl::StatusOr<std::optional<Fault>> fault = executor_->CheckLinks(result);
  if (!fault.ok()) return GiveUp(fault.status());
  fault_ = *fault;
}

void StepLoop::NoteReduction(Array array) {
  if (watches_gradients_ && !reduced_gradient_ && step_open_) {
    reduced_gradient_ = executor_->LooksLikeGradient(array);
  }
}

void StepLoop::Allreduce(Array array, const ReduceOptions& options) {
  const std::lock_guard lock(mutex_);
  NoteReduction(array);
  OnLinks("Allreduce", [&](Communicator& links) { return links.Allreduce(array, options); });
}

void StepLoop::StartAllreduce(Array array, const ReduceOptions& options) {
  const std::lock_guard lock(mutex_);
  NoteReduction(array);
  if (CheckOpen("StartAllreduce") && !failed()) executor_->StartAllreduce(array, options);
}

void StepLoop::Wait() {
  const std::lock_guard lock(mutex_);
  OnLinks("Wait", [](Communicator& /*links*/) { return absl::OkStatus(); });
}

std::vector<std::vector<std::byte>> StepLoop::AllgatherBytes(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  std::vector<std::vector<std::byte>> all;
  OnLinks("AllgatherBytes", [&](Communicator& links) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(all, links.AllgatherBytes(bytes));
    return absl::OkStatus();
  });
  return all;
}

bool StepLoop::Vote(bool skip) {
  const std::lock_guard lock(mutex_);
  if (!CheckOpen(skip ? "Skip" : "Commit")) return false;
  if (executor_->has_started()) {
    OnLinks("Commit", [](Communicator& /*links*/) { return absl::OkStatus(); });
  }
  // A rank that does not skip may well have failed because another did so before the reductions.
  const bool links_failed = skip && failed();
  if (!buffers_.empty()) {
    const Array staged = buffers_.Stage(member_index_ == 0);
    OnLinks("Commit", [&](Communicator& links) { return links.Allreduce(staged); });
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
  if (!failed())
    executor_->CloseLinks(fault_.emplace(Fault{.kind = Fault::Kind::kVeto, .reason = reason}));
  EndStep({});
}

void StepLoop::Stop() {
  const std::lock_guard lock(mutex_);
  stop_wanted_ = !redone_;
  if (stop_wanted_ && !step_open_ && !end_) role_->AnnounceStop();
}

bool StepLoop::EndStep(const shard::EndStep& end) {
  using enum MemberMachine::Outcome;
  step_open_ = false;
  // Until the outcome is known, the state must be that of the last commit, if it can be.
  if (!irreversible_) buffers_.Restore();
  const auto outcome = Call<MemberMachine::Outcome>({end, std::exchange(fault_, std::nullopt)});
  redone_ = outcome.value_or(kRedo) == kRedo;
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

std::ranges::iota_view<std::int64_t, std::int64_t> Step::Share(std::int64_t count) const {
  count = std::max<std::int64_t>(count, 0);
  const auto start = [&](int member) {
    const std::int64_t index = std::min(member, active_members_);
    return index * (count / active_members_) + std::min(index, count % active_members_);
  };
  return {start(member_index_), start(member_index_ + 1)};
}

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

const std::string& Replica::checkpoint_folder() const { return loop_->stage().folder(); }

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

void Replica::KeepAlive(absl::Duration duration) { loop_->KeepAlive(duration); }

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

}  // namespace muster
