#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/compat/torchft/lighthouse_machine.h"
#include "coordinator/core/quorum_service.h"
#include "coordinator/server/port.h"
#include "net/address.h"
#include "net/tls.h"

namespace muster {

class StoreService;

// Puts a coordinator on a port. Destroying it delivers the answers that are under way, and then
// closes every connection.
class Server {
 public:
  struct Options {
    HostPort bind = {.host = "127.0.0.1"};  // Port zero takes a free one.
    std::string token;                      // If not empty, every client must have it.
    // Without a token: who may connect, beside loopback. With one: whose XLA and torchft clients
    // are admitted.
    std::vector<Cidr> allow;
    bool standalone = true;  // False when a job's rank 0 hosts it. Probe() reports this.
    std::optional<std::string> status_token;  // For `muster status`, in place of `token`.
    std::optional<torchft::LighthouseRules> lighthouse;  // Serves torchft too, and its pages.
    bool allow_only = false;       // `allow` holds for those that have the token too.
    std::optional<ServerTls> tls;  // If set, native clients must speak it.
    int listener = -1;             // A socket to copy, in place of binding one.

    // Its token is a launcher's job id, which an operator cannot show.
    bool is_guarded_by_job_id() const { return !token.empty() && status_token == ""; }
  };

  // `quorum_service` and `store_service` must outlive the server. Without a store service it serves
  // replicas alone. InvalidArgument: the address is not loopback, and there is neither a token nor
  // a range.
  static absl::StatusOr<std::unique_ptr<Server>> Start(QuorumService& quorum_service,
                                                       const Options& options,
                                                       StoreService* store_service = nullptr);

  // For a coordinator that does not lead: it answers health checks, and tells all else `why`.
  static absl::StatusOr<std::unique_ptr<Server>> StartStandby(
      const Options& options, const std::function<std::string()>& why);

  // For one that must not serve its job: it fails every call with `why`, which anyone may read.
  static absl::StatusOr<std::unique_ptr<Server>> StartRefusing(const Options& options,
                                                               const std::string& why);

  const HostPort& address() const { return address_; }  // With the port that was taken.

 private:
  Server(HostPort address, std::unique_ptr<Port> port)
      : address_(std::move(address)), port_(std::move(port)) {}

  static absl::StatusOr<std::unique_ptr<Server>> Open(const Options& options,
                                                      absl::Duration silence,
                                                      Port::Services services);

  HostPort address_;
  std::unique_ptr<Port> port_;
};

}  // namespace muster
