#include "muster/replica.h"

#include <filesystem>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/status.h"
#include "coordinator/server/free_ports.h"
#include "rpc/stream/fork_check.h"
#include "state/checkpoint/file_store.h"
#include "state/state_buffer.h"
#include "worker/replica/signal_delay.h"
#include "worker/replica/stack_dump.h"
#include "worker/replica/step_loop.h"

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
  for (const StateBuffer& buffer : options.buffers) {
    if (buffer.device) return BadBuffer(buffer, "changes in a step, so it must be in host memory");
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
  const absl::StatusOr<std::filesystem::path> path = ParseStorePath(*given);
  MUSTER_RETURN_IF_ERROR(WithContext(path.status(), source));
  if (IsUrl(*path)) return CheckpointRoot{*path};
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

absl::StatusOr<std::unique_ptr<StepLoop>> StepLoop::Create(State state,
                                                           std::optional<StateCallbacks> callbacks,
                                                           const Replica::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckOptions(options));
  MUSTER_RETURN_IF_ERROR(CheckNotForked());
  for (const StateBuffer& buffer : options.buffers)
    state.emplace_back(buffer).changes_in_step = true;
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
  AllowStackCapture();
  ShardRole::Context context = {
      loop->options_, *loop->executor_, [self = loop.get()] { return self->WantsToLeave(); },
      loop->stage_,   supervisor,       root.is_default};
  const auto start = shard.index == 0 ? StartFirstShard : StartOtherShard;
  MUSTER_ASSIGN_OR_RETURN(loop->role_, start(std::move(context), *bootstrap));
  *role = loop->role_.get();
  return loop;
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
