#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/communicator.h"
#include "muster/coordination_client.h"
#include "muster/hosting.h"
#include "muster/placement.h"
#include "muster/store.h"

namespace muster {

// This process's part in a distributed job, under whatever launcher started it:
//
//   absl::StatusOr<muster::Job> job = muster::Job::Initialize();
//
// A process has one at a time. Every method is thread-safe. docs/job.md is the manual.
class Job {
 public:
  struct Options {
    // Each value that is set wins over the launcher's.
    std::optional<std::string> coordinator;  // "host:port", or ":port" to keep the detected host.
    std::optional<int> rank;
    std::optional<int> world_size;
    std::optional<int> local_rank;
    std::optional<std::vector<int>> local_device_ids;  // By default, the local rank alone.
    std::optional<std::string> token;                  // MUSTER_TOKEN

    std::vector<Detector> detectors = DefaultDetectors();
    // The name of the one detector to use, which must match; or "none" to use none.
    std::optional<std::string> launcher;

    absl::Duration initialization_timeout = absl::Seconds(300);
    absl::Duration shutdown_timeout = absl::Minutes(5);

    Hosting hosting = Hosting::kAuto;
    // The rest is for a coordinator that rank 0 hosts. Give every rank the same values.
    // "host:port", "host" or ":port"; else MUSTER_COORDINATOR_BIND_ADDRESS; else all interfaces.
    std::optional<std::string> bind_address;
    // A rank's failure is then not the job's, and a new process may take its place.
    bool recoverable = false;
    absl::Duration heartbeat_timeout = absl::Seconds(5);  // A rank this long silent has failed.
  };

  struct CommunicatorOptions {
    // For the other ranks to come, and then the communicator's own.
    absl::Duration timeout = absl::Minutes(5);
    Transport transport = Transport::kAuto;
  };

  using Node = CoordinationClient::Node;

  // Finds or hosts the coordinator, and blocks until every rank has connected to it.
  //   InvalidArgument: an option or a variable is wrong; the message names it.
  //   FailedPrecondition: the process has a Job, this rank cannot host the coordinator, or the
  //     port is another job's.
  //   Unauthenticated: a provided coordinator refused the token.
  //   AlreadyExists: a later process has taken this rank.
  //   DeadlineExceeded: the message says who is missing.
  static absl::StatusOr<Job> Initialize(const Options& options);
  static absl::StatusOr<Job> Initialize();

  // True from a successful Initialize() until that Job has ended.
  static bool IsInitialized();

  Job(Job&&) noexcept;
  Job& operator=(Job&&) noexcept;
  // Shutdown(); or Abandon(), during an exception. In a forked child it does nothing.
  ~Job();

  // These two end the Job: its pending and later calls fail, its stores' too, and Initialize() may
  // be called again. Communicators and a Replica live on. Both are safe to repeat. The rank that
  // hosts the coordinator then keeps it up while others need it, for at most `shutdown_timeout`.
  //
  // Blocks until every rank has called it, unless the job is recoverable.
  absl::Status Shutdown();
  // For a rank that cannot go on: the others learn that it has failed.
  void Abandon();

  int rank() const { return placement().rank; }
  int world_size() const { return placement().world_size; }
  int local_rank() const { return placement().local_rank; }
  const std::vector<int>& local_device_ids() const;  // For the program; Muster opens no device.
  const Placement& placement() const;

  // OK, or why the job has failed.
  absl::Status health() const;

  // Keys below ".muster" are Muster's own.
  Store store() const;

  // As in CoordinationClient.
  absl::Status Barrier(const std::string& name, absl::Duration timeout,
                       const std::vector<int>& ranks = {}) const;
  absl::StatusOr<std::vector<Node>> LiveNodes(absl::Duration timeout,
                                              const std::vector<int>& ranks = {}) const;

  // A communicator of all ranks, which must all call this. Calls are matched in the order in which
  // they are made, so make them on one thread. It may be called again after a failure.
  // DeadlineExceeded names the ranks that did not call.
  absl::StatusOr<Communicator> NewCommunicator(const CommunicatorOptions& options) const;
  absl::StatusOr<Communicator> NewCommunicator() const;

  // The "host:port" at which the coordinator serves XLA's clients for this job's ranks, which must
  // all call this, as they do NewCommunicator(). Each call starts a runtime, and ends the last.
  struct XlaOptions {
    absl::Duration heartbeat_timeout = absl::Seconds(100);
    absl::Duration initialization_timeout = absl::Minutes(5);
    absl::Duration shutdown_timeout = absl::Minutes(5);
  };
  absl::StatusOr<std::string> NewXlaRuntime(const XlaOptions& options) const;

 private:
  class Impl;
  explicit Job(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
