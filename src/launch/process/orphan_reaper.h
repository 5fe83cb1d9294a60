#pragma once

#include <sys/types.h>

#include <utility>

#include <absl/status/statusor.h>

#include "base/ids.h"
#include "base/posix.h"

namespace muster::launch {

// A small process that sleeps until this one dies without cleaning up, and then kills the
// workers' descendants. The kernel's parent-death signal reaches only the workers themselves.
class OrphanReaper {
 public:
  // Forks, so call it before any thread starts.
  static absl::StatusOr<OrphanReaper> Start();

  pid_t pid() const { return pid_; }

  // Replaces what is known of `rank`. A `group` of zero means none.
  void Watch(ReplicaId rank, LaunchId launch, pid_t group) const;

 private:
  OrphanReaper(pid_t pid, UniqueFd socket) : pid_(pid), socket_(std::move(socket)) {}

  pid_t pid_;
  UniqueFd socket_;
};

}  // namespace muster::launch
