#pragma once

#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "net/address.h"
#include "worker/bootstrap/config.h"

// Which of a job's own processes runs its coordinator, and where. The rules are the same for the
// first rank of a launcher and for the `muster run` of the first node.
namespace muster {

class CoordinatorDaemon;

inline constexpr const char* kLoopback = "127.0.0.1";

enum class HostingChoice : std::uint8_t {
  kHost,
  kHostUnlessProvided,  // It gives way if a standalone coordinator has the port.
  kJoin,
  kWrongNode,  // Nobody would host the coordinator.
};

// For that first process. `is_own`: the coordinator's address is one of this node's. `is_derived`:
// the launcher gave that address, and not the user.
HostingChoice ChooseToHost(Hosting hosting, bool is_own, bool is_derived);

// Where a coordinator listens that is dialled at `address`. An empty host means all interfaces.
HostPort BindAddressFor(const HostPort& address, const std::optional<HostPort>& bind);
absl::StatusOr<UniqueFd> ListenAt(const HostPort& bind);
HostPort LocalAddressOf(const CoordinatorDaemon& coordinator);  // Where its own node reaches it.

// The coordinator that runs inside one of a job's ranks.
class HostedCoordinator {
 public:
  // A rank must name `job`. AlreadyExists: the port is taken.
  static absl::StatusOr<std::unique_ptr<HostedCoordinator>> Start(const HostPort& bind,
                                                                  const std::string& job,
                                                                  const BootstrapConfig& settings);
  HostedCoordinator(const HostedCoordinator&) = delete;
  HostedCoordinator& operator=(const HostedCoordinator&) = delete;
  // First waits, for at most `shutdown_timeout`, for the ranks that still need it.
  ~HostedCoordinator();

  static bool AnyInThisProcess();

  const CoordinatorDaemon& daemon() const { return *daemon_; }

 private:
  HostedCoordinator(std::unique_ptr<CoordinatorDaemon> daemon, absl::Duration shutdown_timeout);

  std::unique_ptr<CoordinatorDaemon> daemon_;
  absl::Duration shutdown_timeout_;
};

}  // namespace muster
