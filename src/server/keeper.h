#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include <absl/status/statusor.h>

#include "base/appender.h"
#include "base/posix.h"
#include "server/coordinator_host.h"
#include "storage/election.h"

namespace muster {

// The coordinator of `muster serve` or `muster run`: its port, where it keeps its state, and its
// event log. With etcd it stands by until it is elected, and again once it is deposed. Thread-safe.
class Keeper {
 public:
  struct Options {
    CoordinatorHost::Options host;
    std::string state_dir;
    EtcdOptions etcd;
    std::string event_log;
    std::string address;  // How the standbys name this one. By default, by its host's name.
    // What becomes of this coordinator. Called on any thread, and must not block.
    std::function<void(bool trouble, const std::string& line)> on_news;
  };

  // InvalidArgument: the message names the flag.
  static absl::StatusOr<std::unique_ptr<Keeper>> Start(UniqueFd listener, Options options);

  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();  // A leader resigns, so that a standby takes over at once.

  const HostPort& address() const { return options_.host.server.bind; }  // With the port taken.

  // Null while it stands by. Without etcd it is always the same.
  std::shared_ptr<CoordinatorHost> leading() const;

  // Not OK once it cannot go on.
  absl::Status health() const;

 private:
  Keeper(UniqueFd listener, Options options);

  absl::Status Prepare();
  absl::Status Lead(const std::shared_ptr<Storage>& storage);
  absl::Status StandBy();
  std::shared_ptr<Storage> AwaitElection();
  absl::Status Serve(const std::shared_ptr<Storage>& storage);
  void RunElections();
  bool Pause();  // False once it is to stop.

  const UniqueFd listener_;
  Options options_;
  std::optional<Appender> events_;
  std::optional<Election> election_;
  std::unique_ptr<Server> standby_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<CoordinatorHost> leading_;
  std::string standing_ = "it has only just started";  // Why it does not lead.
  absl::Status health_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace muster
