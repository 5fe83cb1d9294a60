#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"

namespace muster {

// Any rank of a replica but its first. It asks the coordinator only where the first is.
class OtherShardRole final : public ShardRole {
 public:
  // Blocks until the first shard has heard from all the others.
  static absl::StatusOr<std::unique_ptr<ShardRole>> Start(Context context,
                                                          const Bootstrap& bootstrap);

  absl::StatusOr<ShardCommand> Call(ShardReport call) override;
  absl::Status Abandon(const absl::Status& error) override;
  void AnnounceStop() override;
  void SetWaiting(bool waiting) override;
  void NoteProgress() override;
  void Terminate() override;
  void LeaveNow() override;
  bool leaves_now() override;

 private:
  explicit OtherShardRole(Context context);

  void AddOwnWork(int depth) override;
  ShardHeartbeat OwnHeartbeat() const;

  absl::Status JoinFirstShard(const Bootstrap& bootstrap);
  absl::StatusOr<UniqueFd> Dial(const LookupResponse& first_shard, const Cancellation& outdated,
                                absl::Time deadline);
  absl::StatusOr<ShardReport> ExecuteCommand(const ShardCommand& command);

  const Context context_;
  ShardExecutor& executor_;
  std::int64_t step_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<int> own_work_ = 0;
  std::atomic<bool> terminating_ = false;
  std::atomic<bool> leave_now_ = false;
  std::atomic<bool> stops_ = false;
  std::unique_ptr<ShardControl> control_;  // Its thread uses the above.
};

}  // namespace muster
