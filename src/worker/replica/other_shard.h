#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "worker/replica/shard_control.h"
#include "worker/replica/shard_role.h"

namespace muster {

// Any rank of a replica but its first. It asks the coordinator only where its leader is.
class FollowerRole final : public Role {
 public:
  // Blocks until the leader has all its followers.
  static absl::StatusOr<std::unique_ptr<Role>> Start(Context context, const Venue& venue);

  absl::StatusOr<Order> Call(Report call) override;
  absl::Status Abandon(const absl::Status& error) override;
  void AnnounceStop() override;
  void SetWaiting(bool waiting) override;
  void NoteProgress() override;
  void Terminate() override;
  void LeaveNow() override;
  bool leaves_now() override;

 private:
  explicit FollowerRole(Context context);

  void AddOwnWork(int depth) override;
  Pulse OwnPulse() const;

  absl::Status JoinLeader(const Venue& venue);
  absl::StatusOr<UniqueFd> Dial(const Leader& leader, const Cancellation& outdated,
                                absl::Time deadline);
  absl::StatusOr<Report> Obey(const Order& order);

  const Context context_;
  ShardWorker& worker_;
  std::int64_t step_ = 0;
  std::atomic<bool> waiting_ = false;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<int> own_work_ = 0;
  std::atomic<bool> terminating_ = false;
  std::atomic<bool> leave_now_ = false;
  std::atomic<bool> stops_ = false;
  std::unique_ptr<Crew> crew_;  // Its thread uses the above.
};

}  // namespace muster
