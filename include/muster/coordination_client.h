#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/store.h"

namespace muster {

// One node's connection to a CoordinationService. Connect() and Shutdown() are for one thread;
// everything else is thread-safe. It never uses a proxy, and never aborts the process.
class CoordinationClient {
 public:
  struct Options {
    std::string address;  // "host:port", or "a:1,b:2" for coordinators that elect a leader.
    // The same service's other addresses, if it is not known which can be reached.
    std::vector<std::string> other_addresses;
    int node_id = 0;
    int node_count = 0;  // If not zero, it is checked against the service's, or gives it.
    std::string token;   // If empty, MUSTER_TOKEN or the user's own.

    absl::Duration rpc_timeout = absl::Seconds(120);  // For a call that waits for no other node.
    absl::Duration init_timeout = absl::Minutes(5);  // Zero makes one attempt to reach the service.
    absl::Duration shutdown_timeout = absl::Minutes(5);

    // How long the service may be silent. An interval, if set, makes that `heartbeat_interval`
    // times `max_missed_heartbeats`. The client always beats often enough for the service.
    absl::Duration heartbeat_timeout = absl::Seconds(100);
    std::optional<absl::Duration> heartbeat_interval;
    int max_missed_heartbeats = 10;

    bool compression = false;  // Of large messages to another host.
    bool shutdown_on_destruction = true;
    bool poll_for_errors = true;  // Hear of another node's failure as it happens.

    // Called once, on a thread of the client's, when the service goes silent or the job fails. It
    // may call the client, but not destroy it. With none, pending and later calls fail with that
    // error. With one, they go on as far as the service allows.
    std::function<void(const absl::Status&)> on_failure;

    std::string service_name = "the coordinator";  // What errors call it.
    std::string job_id;  // A coordinator that a rank hosts admits only those of its own job.
  };

  struct Node {
    int id = 0;
    std::uint64_t incarnation = 0;  // Differs for each process that has had this id.

    bool operator==(const Node&) const = default;
  };

  // Opens no connection. InvalidArgument: the message names the option.
  static absl::StatusOr<CoordinationClient> Create(Options options);

  CoordinationClient(CoordinationClient&&) noexcept;
  CoordinationClient& operator=(CoordinationClient&&) noexcept;
  ~CoordinationClient();

  // Blocks until all nodes have connected. DeadlineExceeded lists those that are missing.
  absl::Status Connect();

  // Blocks until all nodes have called it; in a recoverable job it returns at once.
  absl::Status Shutdown();

  // After Connect(), from any thread: hangs up, so that pending and later calls fail. Unless the
  // node has shut down, the service takes that for its failure.
  void Disconnect();

  // OK, or the failure that `on_failure` is for.
  absl::Status health() const;

  // After Connect(): the numeric address, of this host, that leads to the service.
  std::string local_host() const;
  // After Connect(): the numeric "host:port" at which the service answered.
  std::string service_address() const;

  Store store() const;

  // Waits for `nodes`, or for all. A name may be used again, with the same nodes.
  // DeadlineExceeded lists those that are missing.
  absl::Status Barrier(const std::string& name, absl::Duration timeout,
                       const std::vector<int>& nodes = {}) const;

  // Waits until every live one of `nodes` (or of all) has asked, and gives each the same answer.
  absl::StatusOr<std::vector<Node>> LiveNodes(absl::Duration timeout,
                                              const std::vector<int>& nodes = {}) const;

 private:
  explicit CoordinationClient(std::shared_ptr<StoreLink> link);
  std::shared_ptr<StoreLink> link_;
};

}  // namespace muster
