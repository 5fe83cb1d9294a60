#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "job/role.h"
#include "job/shard_worker.h"
#include "job/termination.h"
#include "job/venue.h"
#include "muster/replica.h"
#include "state/step_buffers.h"

namespace muster {

// Behind Replica and Step: checks the program's calls, and takes them to this rank's Role.
class StepLoop {
 public:
  static absl::StatusOr<std::unique_ptr<StepLoop>> Create(State state,
                                                          std::optional<StateCallbacks> callbacks,
                                                          const Replica::Options& options);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop();

  const Placement& placement() const { return placement_; }
  Shard shard() const { return worker_->shard(); }

  absl::StatusOr<Step*> Next(std::int64_t total_steps);
  absl::StatusOr<Replica::Handover> Leave();
  void LeaveAfterStep() { leave_wanted_ = true; }
  absl::Status Abandon(absl::Status error);  // Returns `error`.

  void Allreduce(Array array, const ReduceOptions& options);
  void StartAllreduce(Array array, const ReduceOptions& options);
  void Wait();
  std::vector<std::vector<std::byte>> AllgatherBytes(std::span<const std::byte> bytes);
  bool failed() const { return !worker_->linked(); }
  bool Commit(bool skip);
  void Veto(const std::string& reason);

 private:
  StepLoop(Replica::Options options, std::shared_ptr<const Venue> venue,
           std::unique_ptr<ShardWorker> worker);

  absl::Status CheckTotal(std::int64_t total_steps) const;
  bool WantsToLeave() const;
  Order Call(Report call);
  Order EndStep(Report call);
  void End(Order end);
  void OnLinks(const char* call, absl::FunctionRef<absl::Status(Communicator&)> body);
  // False, and the end of the loop, if no attempt is open.
  bool CheckOpen(const char* call);

  const Replica::Options options_;
  const Placement placement_;
  StepBuffers buffers_;
  std::atomic<bool> leave_wanted_ = false;

  std::optional<TerminationDelay> termination_;  // Ends the process, so it outlives the rest.
  std::shared_ptr<const Venue> venue_;  // Outlives the role, whose farewell it may wait for.
  std::unique_ptr<ShardWorker> worker_;
  std::unique_ptr<Role> role_;

  Step step_{*this};
  bool step_open_ = false;
  bool left_ = false;
  std::optional<std::int64_t> total_steps_;
  std::optional<Order> end_;
};

}  // namespace muster
