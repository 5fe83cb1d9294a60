#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <absl/status/statusor.h>

#include "base/status.h"
#include "worker/replica/shard_control.h"
#include "worker/replica/shard_executor.h"

namespace muster {

// How a replica's first rank has all its ranks carry out a command.
struct AllShards {
  // Adds the other ranks' reports to this one's.
  template <typename Report>
  absl::StatusOr<Report> Collect(absl::StatusOr<Report> all) const {
    for (std::size_t other = 0; all.ok() && other < control->size(); ++other) {
      MUSTER_ASSIGN_OR_RETURN(const Report one, control->Receive<Report>(other));
      all->Add(one);
    }
    return all;
  }

  auto Run(const auto& command) const {
    control->Send(command);
    return Collect(executor.Execute(command));
  }

  ShardExecutor& executor;
  const std::unique_ptr<ShardControl>& control;
};

}  // namespace muster
