#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "coordinator/compat/torchft/lighthouse_machine.h"
#include "coordinator/core/quorum_service.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/port.h"
#include "net/address.h"
#include "net/tls.h"

namespace muster {

// Where a coordinator listens, and whom it admits.
struct ServerOptions {
  HostPort bind = {.host = "127.0.0.1"};  // Port zero takes a free one.
  std::string token;                      // If empty, Complete() finds it.
  std::vector<Cidr> allow;                // Whose XLA and torchft clients are admitted.
  bool standalone = true;          // False when a job's rank 0 hosts it. Probe() reports this.
  std::optional<std::string> job;  // What its ranks must name. An operator need not.
  std::optional<torchft::LighthouseRules> lighthouse;  // Serves torchft too, and its pages.
  bool allow_only = false;       // `allow` holds for those that have the token too.
  std::optional<ServerTls> tls;  // The user's own. If set, native clients must speak it.
  int listener = -1;             // A socket to copy, in place of binding one.
  bool is_private = false;       // The token is made up for this job alone.

  std::string job_by_command;  // If not empty, a client that names its job in that way must match.
  std::string name;            // By which other hosts dial it, if that is known.

  // What stored state knows the job by, if the token is one that all the user's jobs share: "job/"
  // and the launcher's id, or nothing.
  std::optional<std::string> owner;
  // The user's XLA and torchft clients on this host need no `allow`, as they could read the token.
  bool admits_own_user = false;

  // Fails as FindToken() does.
  absl::Status Complete();
};

// Opens the port of `options`, and writes its number there. `silence` is as in Port::Options.
// InvalidArgument: the address is not loopback, and the token is too short.
absl::StatusOr<std::unique_ptr<Port>> OpenPort(ServerOptions& options, Port::Services services,
                                               absl::Duration silence = absl::ZeroDuration(),
                                               std::shared_ptr<AllowList> allow = nullptr);

// A whole coordinator: the quorum service and the store service, on one port. Destroying it
// delivers the answers that are under way, and then closes every connection. Thread-safe.
class CoordinatorServer {
 public:
  struct Options {
    QuorumService::Options quorum_service;
    StoreService::Options store_service;
    ServerOptions server;
  };

  static absl::StatusOr<std::unique_ptr<CoordinatorServer>> Start(Options options);
  CoordinatorServer(const CoordinatorServer&) = delete;
  CoordinatorServer& operator=(const CoordinatorServer&) = delete;
  ~CoordinatorServer();

  const HostPort& address() const { return address_; }  // With the port that was taken.
  QuorumService& quorum_service() const { return *quorum_service_; }
  StoreService& store_service() const { return *store_service_; }

  absl::Status health() const;  // That of both.

 private:
  CoordinatorServer() = default;

  std::unique_ptr<StoreService> store_service_;
  std::unique_ptr<QuorumService> quorum_service_;
  HostPort address_;
  std::unique_ptr<Port> port_;  // Last, so that it stops first.
};

}  // namespace muster
