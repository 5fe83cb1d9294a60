#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "worker/bootstrap/config.h"

namespace muster {

class CoordinatorServer;

// The coordinator that runs inside one of a job's ranks.
class HostedCoordinator {
 public:
  struct Options {
    HostPort bind;             // An empty host means all interfaces.
    std::string credential;    // What a rank must show.
    std::string status_token;  // What `muster status` must; it cannot know the job's id.
    int world_size = 1;
    absl::Duration registration_timeout;
    HostingOptions terms;
  };

  // AlreadyExists: the port is taken.
  static absl::StatusOr<std::unique_ptr<HostedCoordinator>> Start(const Options& options);
  HostedCoordinator(const HostedCoordinator&) = delete;
  HostedCoordinator& operator=(const HostedCoordinator&) = delete;
  // First waits, for at most `shutdown_timeout`, for the ranks that still need it.
  ~HostedCoordinator();

  static bool AnyInThisProcess();

  const HostPort& bound() const;
  HostPort local_address() const;  // Where this host reaches it.

 private:
  HostedCoordinator(std::unique_ptr<CoordinatorServer> coordinator,
                    absl::Duration shutdown_timeout);

  std::unique_ptr<CoordinatorServer> coordinator_;
  absl::Duration shutdown_timeout_;
};

}  // namespace muster
