#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/log_appender.h"
#include "base/posix.h"
#include "coordinator/server/coordinator_server.h"
#include "coordinator/storage/election.h"
#include "coordinator/storage/ownership.h"

namespace muster {

// The coordinator of `muster serve` or `muster run`: its port, where it keeps its state, and its
// event log. With etcd it stands by until it is elected, and again once it is deposed. Thread-safe.
class CoordinatorDaemon {
 public:
  struct Options {
    CoordinatorServer::Options coordinator;
    std::string state_dir;
    EtcdOptions etcd;
    std::string event_log;
    std::string address;  // How the standbys name this one. By default, by its host's name.
    // What becomes of this coordinator. Called on any thread, and must not block.
    std::function<void(bool trouble, const std::string& line)> on_log;
  };

  // InvalidArgument: the message names the flag. AlreadyExists: the state is another job's.
  static absl::StatusOr<std::unique_ptr<CoordinatorDaemon>> Start(UniqueFd listener,
                                                                  Options options);

  CoordinatorDaemon(const CoordinatorDaemon&) = delete;
  CoordinatorDaemon& operator=(const CoordinatorDaemon&) = delete;
  // A leader resigns, so that a standby takes over at once. One whose state is another job's first
  // stays a few seconds, to say so to the agents and workers that started with it.
  ~CoordinatorDaemon();

  // With the port that was taken.
  const HostPort& address() const { return options_.coordinator.server.bind; }

  // Null while it stands by. Without etcd it is always the same.
  std::shared_ptr<CoordinatorServer> leading() const;

  // Not OK once it cannot go on.
  absl::Status health() const;

 private:
  CoordinatorDaemon(UniqueFd listener, Options options);

  absl::Status Prepare();
  absl::Status Lead(const std::shared_ptr<Storage>& storage);
  absl::Status StandBy();
  void OwnPlace(std::string place, std::string flag, std::string record);
  void TellClients(const absl::Status& why);
  absl::StatusOr<std::shared_ptr<Storage>> AwaitElection();
  absl::Status CheckLeader(Ownership::Match match, const std::string& leader);
  absl::Status Serve(const std::shared_ptr<Storage>& storage);
  void RunElections();
  bool Pause();  // False once it is to stop.

  const UniqueFd listener_;
  Options options_;
  std::optional<LogAppender> events_;
  std::optional<Election> election_;
  std::optional<Ownership> ownership_;
  std::unique_ptr<Port> standby_;  // While it does not lead.
  bool seen_alive_ = false;        // It has led this job, or stood by for a leader of it.
  absl::Time doubted_since_ = absl::InfiniteFuture();
  absl::Time refusing_until_ = absl::InfinitePast();

  mutable std::mutex mutex_;
  std::shared_ptr<CoordinatorServer> leading_;
  std::string standby_reason_ = "it has only just started";  // Why it does not lead.
  absl::Status health_;
  std::stop_source stop_;
  std::thread thread_;
};

}  // namespace muster
