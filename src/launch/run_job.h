#pragma once

#include <absl/status/statusor.h>

#include "coordinator/server/coordinator_daemon.h"
#include "launch/node_placement.h"
#include "launch/options.h"

namespace muster::launch {

// Does all of `muster run`, and returns its exit status. It takes over the process's signals and
// children, so call it once, from the main thread, before any other thread starts.
// The options must be within their flags' ranges.
// An error means that no worker was started. InvalidArgument: the message names the flag.
absl::StatusOr<int> RunJob(const RunOptions& options, NodeOptions node_options,
                           CoordinatorDaemon::Options daemon_options);

}  // namespace muster::launch
