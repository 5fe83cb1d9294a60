#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "worker/bootstrap/config.h"
#include "worker/bootstrap/hosting.h"

namespace muster {

class RetryDeadline;

inline constexpr const char* kHostedCoordinatorAdvice =
    "A job whose coordinator is in rank 0 does not survive rank 0; with `muster run` or `muster "
    "serve` it does";

// A job's coordinator, which this process has found or is hosting. A Job and its
// Replica share one, and a hosted coordinator stops when the last of them lets go. Immutable.
class Bootstrap {
 public:
  // May block for `options.timeout`.
  //   InvalidArgument: an option or a variable is wrong.
  //   FailedPrecondition: this rank cannot host, or the port is another job's.
  //   DeadlineExceeded: no coordinator answered.
  static absl::StatusOr<std::shared_ptr<const Bootstrap>> Open(const BootstrapOptions& options);

  const BootstrapConfig& settings() const { return settings_; }
  const Placement& placement() const { return settings_.placement; }

  // One, unless there are several coordinators that elect a leader.
  std::vector<HostPort> addresses() const {
    return settings_.elected() ? settings_.addresses : std::vector{address_};
  }
  Credential credential() const;

  // What the search for the coordinator has left of `timeout`, but enough for one attempt.
  absl::Duration Left(absl::Duration timeout) const;

  bool hosted_here() const { return hosted_ != nullptr; }
  // Whether the coordinator is inside one of the job's ranks. May ask it, so connect first.
  bool LivesInARank() const;

  // LivesInARank() and not here, as far as the search has shown.
  bool known_to_be_in_another_rank() const { return !hosted_here() && !standalone_.value_or(true); }

  // What errors call the coordinator.
  std::string Name() const;

  // An error of connecting, with the address and the remedy.
  absl::Status Explain(const absl::Status& error) const;

 private:
  explicit Bootstrap(BootstrapConfig settings);

  absl::Status Establish(const Environment& environment, RetryDeadline& retry);
  absl::Status AgreeOnPort(const Environment& environment);
  absl::Status HostOrJoin(RetryDeadline& retry);
  absl::StatusOr<bool> AwaitIsOwnHost(RetryDeadline& retry) const;
  absl::Status Host(const HostPort& address);
  absl::Status Find(RetryDeadline& retry);
  absl::Status AwaitVacancy(RetryDeadline& retry) const;
  std::vector<HostPort> Candidates() const;

  BootstrapConfig settings_;
  HostPort address_;
  absl::Duration searched_for_;
  std::optional<bool> standalone_;
  std::unique_ptr<HostedCoordinator> hosted_;
};

// That of the process's Job, or null. Thread-safe.
std::shared_ptr<const Bootstrap> CurrentJobBootstrap();
void SetCurrentJobBootstrap(std::shared_ptr<const Bootstrap> bootstrap);

}  // namespace muster
