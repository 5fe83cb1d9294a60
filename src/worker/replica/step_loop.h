#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include <absl/functional/function_ref.h>

#include "muster/replica.h"
#include "state/step_buffers.h"
#include "worker/replica/kept_inputs.h"
#include "worker/replica/shard_role.h"
#include "worker/replica/signal_delay.h"

namespace muster {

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

  std::ranges::iota_view<std::int64_t, std::int64_t> Share(std::int64_t count) const override;
  void Allreduce(Array array, const ReduceOptions& options) override;
  void StartAllreduce(Array array, const ReduceOptions& options) override;
  void Wait() override;
  std::vector<std::vector<std::byte>> AllgatherBytes(std::span<const std::byte> bytes) override;
  bool failed() const override;
  bool redone() const override { return redone_; }
  void HoldState(bool held) override;
  void MarkIrreversible() override;
  bool Commit() override { return Vote(/*skip=*/false); }
  void Skip() override { Vote(/*skip=*/true); }
  void Veto(const std::string& reason) override;
  void Stop() override;

  // The rest is for loops that Muster runs for the program, as Python's are.
  const shard::BeginStep& attempt() const { return attempt_; }
  bool call_failed() const { return failed_; }  // Unlike failed(), it does not look for news.
  bool leads() const;                           // This member's buffers are those that count.

  void KeepSharesEqual() { needs_equal_shares_ = true; }  // This attempt is not to be timed.

  // Before a reduction of work that is to outlive its failure. The memory must stay valid until the
  // attempt ends or goes on.
  void KeepInput(Array array);
  bool RestoreInputs();  // After a failure. False if any is lost.
  // Ends an attempt that has failed, and goes on with it in the next quorum. False if this replica
  // cannot go on from its state, and the attempt has then failed for good.
  bool Resume();
  // Fails the attempt on this member alone, which must have made no call in it since the quorum's
  // start that the others are not going to make. Its next attempt is in the same quorum.
  void Discard();

  // While the state goes to a learner or a checkpoint from where it lies, the program must call
  // this before it changes any of that.
  bool serves_state() const { return executor_->reads_state(); }
  void Preserve();
  void DelaySaves(bool delayed);  // HoldState() without that.
  // It is one, or feeds one. A call that a lone member could spare itself is then still needed.
  bool has_learners() const { return learner_ || !executor_->feeds().empty(); }

 private:
  StepLoop(Replica::Options options, std::shared_ptr<const Bootstrap> bootstrap, Stage stage,
           SupervisorLink& supervisor, bool has_default_folder);

  bool Vote(bool skip);

  // The caller of these holds the lock.
  absl::Status CheckNext(std::int64_t total_steps);
  std::optional<std::uint64_t> HashOwnState();
  void Begin();
  void Open(shard::BeginStep begin);
  bool HasFailed();
  absl::Duration WorkTime() const;
  // Empty once the loop has ended.
  template <typename Answer>
  std::optional<Answer> Call(shard::Call call);
  bool EndStep(shard::EndStep end);  // Returns whether to apply the update.
  void Depart(Departure departure, std::optional<Fault> fault = std::nullopt);
  void GiveUp(const absl::Status& error);
  void End(shard::End end);
  void Close();
  void OnLinks(const char* call, absl::FunctionRef<absl::Status()> body = absl::OkStatus);
  void NoteResult(const absl::Status& result);
  void NoteReduction(Array array, const ReduceOptions& options);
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

  shard::BeginStep attempt_;
  bool discarded_ = false;  // The role has heard the last of it.
  KeptInputs kept_;
  absl::Time looked_at_;
  bool has_result_ = false;  // Of a call, and the program has yet to ask whether it holds.
  // The last share that it has asked for, when it first asked, and its waits since.
  mutable std::optional<std::int64_t> micro_batches_;
  mutable absl::Time work_began_;
  absl::Duration waited_;
  bool needs_equal_shares_ = false;

  bool step_open_ = false;
  std::optional<Fault> fault_;  // Why the open attempt cannot commit.
  bool redone_ = false;         // The last attempt did not count.
  bool irreversible_ = false;   // Through all of a step's attempts.
  bool stop_wanted_ = false;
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

}  // namespace muster
