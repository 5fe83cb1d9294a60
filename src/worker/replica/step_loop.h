#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "muster/replica.h"
#include "state/step_buffers.h"
#include "worker/bootstrap/bootstrap.h"
#include "worker/replica/shard_executor.h"
#include "worker/replica/shard_role.h"
#include "worker/replica/signal_delay.h"
#include "worker/replica/stage.h"
#include "worker/replica/supervisor_link.h"

namespace muster {

// Behind Replica and Step: checks the program's calls, and takes them to this rank's ShardRole.
// When the job is stopped in a long step, a thread of its own makes the last call in the program's
// place.
class StepLoop {
 public:
  static absl::StatusOr<std::unique_ptr<StepLoop>> Create(State state,
                                                          std::optional<StateCallbacks> callbacks,
                                                          const Replica::Options& options);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop();

  const Placement& placement() const { return placement_; }
  Shard shard() const { return executor_->shard(); }

  absl::StatusOr<Step*> Next(std::int64_t total_steps);
  absl::StatusOr<Replica::Handover> Leave();
  void LeaveAfterStep() { leave_wanted_ = true; }
  absl::Status Break();
  void Fail(const absl::Status& error);
  void Abandon(const absl::Status& error);

  void Allreduce(Array array, const ReduceOptions& options);
  void StartAllreduce(Array array, const ReduceOptions& options);
  void Wait();
  std::vector<std::vector<std::byte>> AllgatherBytes(std::span<const std::byte> bytes);
  bool failed() const { return failed_; }
  bool Commit(bool skip);
  void Veto(const std::string& reason);
  void Stop();

 private:
  StepLoop(Replica::Options options, std::shared_ptr<const Bootstrap> bootstrap, Stage stage,
           SupervisorLink& supervisor, bool has_default_folder);

  // The caller of these holds the lock.
  absl::Status CheckTotal(std::int64_t total_steps) const;
  absl::Status CheckRetry();
  std::optional<std::uint64_t> HashOwnState();
  void Begin();
  ShardCommand Call(ShardReport call);
  ShardCommand EndStep(ShardReport call);
  ShardCommand Depart(Departure departure, std::optional<Fault> fault = std::nullopt);
  absl::Status GiveUp(absl::Status error);  // Returns `error`.
  void End(ShardCommand end);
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

  Step step_{*this};
  bool step_open_ = false;
  bool redone_ = false;  // The last attempt did not count.
  bool stop_wanted_ = false;
  bool watches_gradients_ = false;
  bool reduced_gradient_ = false;
  bool left_ = false;
  std::uint64_t checkpoint_signals_ = CheckpointSignals();
  std::optional<std::int64_t> total_steps_;
  std::optional<ShardCommand> end_;

  std::atomic<bool> leave_wanted_ = false;
  std::atomic<bool> failed_ = true;
  // The step whose update the program may be in the middle of, counted from one. Otherwise zero.
  std::atomic<std::int64_t> updating_ = 0;
  std::jthread watcher_;
};

}  // namespace muster
