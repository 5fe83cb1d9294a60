#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "muster/hosting.h"
#include "muster/listener.h"
#include "muster/placement.h"
#include "net/address.h"
#include "net/token.h"

namespace muster {

enum class BootstrapUser : bool { kJob, kReplica };

// How a coordinator that a rank hosts treats its job.
struct HostingOptions {
  bool recoverable = false;
  std::optional<absl::Duration> heartbeat_timeout;
  absl::Duration shutdown_timeout;
};

// What Job::Options and Replica::Options have in common.
struct BootstrapOptions {
  ExplicitPlacement placement;
  std::vector<Detector> detectors = DefaultDetectors();
  std::optional<std::string> token;
  std::optional<std::string> bind_address;
  Hosting hosting = Hosting::kAuto;
  BootstrapUser user = BootstrapUser::kJob;
  absl::Duration timeout;
  HostingOptions hosted;
};

// Those options, completed from the environment and checked.
struct BootstrapConfig {
  Placement placement;
  std::vector<HostPort> addresses;  // The coordinator's, best first. May be empty.
  std::string token;
  bool token_given = true;  // As in Token.
  std::string job;          // MUSTER_JOB, which `muster run` sets.
  bool is_private = false;  // The process is a job by itself, and has made its token up.
  int ranks_per_replica = 1;
  LaunchId launch = {};          // Not zero under `muster run`.
  std::optional<HostPort> bind;  // An empty host or a port of zero is left to the default.
  Hosting hosting = Hosting::kAuto;
  absl::Duration timeout;
  HostingOptions hosted;
  // The MUSTER_LISTEN_ and MUSTER_ADVERTISED_ variables. What they do not set is empty or zero.
  Listener::Options listener;
  std::string name;  // MUSTER_REPLICA_NAME

  // `addresses` are several coordinators, and not several ways to one.
  bool elected() const { return placement.coordinator_host_given && addresses.size() > 1; }
  // The process hosts a coordinator that no other will dial.
  bool alone() const {
    return hosting != Hosting::kProvided && placement.world_size == 1 &&
           !placement.coordinator_host_given;
  }
};

// Also logs, once per process, what is odd about the environment.
// InvalidArgument: the message names the option or variable.
absl::StatusOr<BootstrapConfig> ReadBootstrapConfig(const BootstrapOptions& options,
                                                    const Environment& environment);

absl::StatusOr<Hosting> ReadHosting(const Environment& environment);  // MUSTER_HOSTING
absl::StatusOr<std::vector<HostPort>> CoordinatorsOf(const Placement& placement);

// For a job on several hosts. InvalidArgument: they cannot have the token in common.
absl::Status CheckSharedBy(const std::string& launcher, const Token& token);

// Those of `detectors` that `launcher` leaves: see Job::Options.
absl::StatusOr<std::vector<Detector>> ChooseDetectors(const std::vector<Detector>& detectors,
                                                      const std::optional<std::string>& launcher);

// Logs a warning, unless this process has logged that text before.
void WarnOnce(const std::string& text);

}  // namespace muster
