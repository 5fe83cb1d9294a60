#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace muster {

// A coordinator inside this process: what `muster serve` runs. It serves CoordinationClient,
// Replica, and the clients of XLA and torchft on one port. Thread-safe.
class CoordinationService {
 public:
  struct Options {
    std::string bind_address = "127.0.0.1:0";  // Port zero takes a free one.
    int node_count = 1;

    std::string token;  // If empty, MUSTER_TOKEN or the user's own.
    // Ranges, such as "10.0.0.0/8", that admit XLA's and torchft's clients, which cannot prove a
    // token.
    std::vector<std::string> allow;

    std::optional<absl::Duration> heartbeat_timeout;  // 5 s, and 100 s for XLA's clients.
    absl::Duration registration_timeout = absl::Minutes(60);
    absl::Duration shutdown_timeout = absl::Minutes(5);

    // A node's failure is then not the job's, and a new process may take its place.
    bool recoverable = false;
  };

  // The port is never shared: if it is taken, the error names it.
  static absl::StatusOr<CoordinationService> Start(const Options& options);

  CoordinationService(CoordinationService&&) noexcept;
  CoordinationService& operator=(CoordinationService&&) noexcept;
  ~CoordinationService();  // Shuts down.

  std::string address() const;  // "host:port", with the port that was taken.

  // Delivers the answers that are under way, and then closes every connection. Safe to repeat.
  void Shutdown();

 private:
  class Impl;
  explicit CoordinationService(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
