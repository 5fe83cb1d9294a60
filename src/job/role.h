#pragma once

#include <functional>

#include <absl/status/status.h>

#include "job/orders.h"
#include "job/shard_worker.h"
#include "job/venue.h"
#include "muster/replica.h"

namespace muster {

// How a rank gets the answer to its program's call: a leader works it out, and a follower asks.
class Role {
 public:
  // The options and the worker outlive the role.
  struct Context {
    const Replica::Options& options;
    ShardWorker& worker;
    std::function<bool()> wants_to_leave;  // Thread-safe.
  };

  virtual ~Role() = default;

  // After an error, the caller must call Abandon() and nothing else.
  virtual absl::StatusOr<Order> Call(Report call) = 0;

  // Gives the state up. Returns `error`, or an earlier cause of the replica's end.
  virtual absl::Status Abandon(const absl::Status& error) = 0;

  // Time that is spent waiting for other replicas does not count toward the step timeout.
  virtual void SetWaiting(bool waiting) = 0;
};

}  // namespace muster
