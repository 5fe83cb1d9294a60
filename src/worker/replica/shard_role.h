#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/status/status.h>

#include "muster/replica.h"
#include "worker/bootstrap/bootstrap.h"
#include "worker/replica/shard_executor.h"
#include "worker/replica/shard_messages.h"
#include "worker/replica/stage.h"
#include "worker/replica/supervisor_link.h"

namespace muster {

// How a rank gets the answer to its program's call: the first shard works it out, and the others
// ask.
class ShardRole {
 public:
  // All that it refers to outlives the role.
  struct Context {
    const Replica::Options& options;
    ShardExecutor& executor;
    std::function<bool()> wants_to_leave;  // Thread-safe.
    const Stage& stage;
    const SupervisorLink& supervisor;
    bool has_default_folder = false;
  };

  virtual ~ShardRole() = default;

  // After an error, the caller must call Abandon() and nothing else.
  virtual absl::StatusOr<shard::Answer> Call(shard::Call call) = 0;

  // Gives the state up. Returns `error`, or an earlier cause of the replica's end.
  virtual absl::Status Abandon(const absl::Status& error) = 0;

  // After a commit, tells of a stop at once, as the process may die before its next call.
  virtual void AnnounceStop() = 0;

  // The first shard hears of the others' marks with their next call.
  virtual void MarkIrreversible() {}

  // A warm-up has done its work, and is about to wait for results. An error fails the attempt.
  virtual absl::Status NoteWarm() { return absl::OkStatus(); }

  // Time that is spent waiting for other replicas does not count toward the step timeout.
  void SetWaiting(bool waiting) {
    waiting_ = waiting;
    NoteActivity();
  }
  // That of a callback or of the disk does, although it is spent inside a call.
  template <typename Body>
  auto DoOwnWork(const Body& body) {
    AddOwnWork(1);
    const absl::Cleanup done = [this] { AddOwnWork(-1); };
    return body();
  }

  // These are for any thread.
  virtual void NoteActivity() = 0;  // This rank has got further, or does something else now.
  // A write in the background must not hide that the program hangs.
  void NoteProgress() {
    if (own_work_ > 0) NoteActivity();
  }
  virtual void NoteLeaveWanted() {}  // It may be in a long wait as a learner.
  virtual void Terminate() = 0;      // A signal is about to end the process.
  // The replica's ranks are not to finish their step: one has left it, or the job is stopping.
  virtual void LeaveNow() = 0;
  virtual bool leaves_now() { return leave_now_; }

 protected:
  explicit ShardRole(Context context) : context_(std::move(context)) {}

  void AddOwnWork(int depth) {
    own_work_ += depth;
    NoteActivity();
  }

  const Context context_;
  ShardExecutor& executor_ = context_.executor;
  std::atomic<bool> waiting_ = false;
  std::atomic<int> own_work_ = 0;
  std::atomic<bool> leave_now_ = false;
};

// For a replica's first rank. Blocks until the coordinator has admitted it and the other shards
// have called.
absl::StatusOr<std::unique_ptr<ShardRole>> StartFirstShard(ShardRole::Context context,
                                                           const Bootstrap& bootstrap);

// For any other. Blocks until the first shard has heard from them all.
absl::StatusOr<std::unique_ptr<ShardRole>> StartOtherShard(ShardRole::Context context,
                                                           const Bootstrap& bootstrap);

}  // namespace muster
