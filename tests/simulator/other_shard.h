#pragma once

#include <functional>
#include <memory>
#include <string>

#include <absl/status/status.h>

#include "simulator/coordinator_process.h"
#include "simulator/world.h"

namespace muster::sim {

// A rank that asks the coordinator where its replica's first shard is.
class OtherShard {
 public:
  using Action = std::function<void()>;

  // `in_process` runs an action as an event of the replica's.
  OtherShard(World& world, CoordinatorProcess& coordinator, LookupRequest lookup,
             std::string first_shard_address, std::function<void(const Action&)> in_process);

  bool found() const { return found_; }
  const absl::Status& refusal() const { return refusal_; }
  void HangUp();

 private:
  void Dial();
  void Receive(const CoordinatorMessage& message);

  World& world_;
  CoordinatorProcess& coordinator_;
  const LookupRequest lookup_;
  const std::string first_shard_address_;
  const std::function<void(const Action&)> in_process_;
  std::shared_ptr<Stream> stream_;
  bool found_ = false;
  absl::Status refusal_;
};

}  // namespace muster::sim
