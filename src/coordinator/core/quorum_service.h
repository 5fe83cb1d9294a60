#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "coordinator/core/drain.h"
#include "coordinator/core/heartbeat_load.h"
#include "coordinator/storage/storage.h"
#include "protocol/agents/agent_machine.h"
#include "protocol/quorum/events.h"
#include "protocol/quorum/job_machine.h"
#include "protocol/quorum/options.h"
#include "protocol/status/recovery_tracker.h"
#include "protocol/status/report.h"

namespace muster {

// Runs the machines of the quorum and the agents with a clock, a timer thread and storage.
// Thread-safe. The timer thread does the writing, so no caller waits for a disk. Meanwhile the
// machines stand still, with what they have decided held back and their inputs queued.
class QuorumService {
 public:
  struct Options {
    QuorumOptions quorum;
    std::shared_ptr<Storage> storage;  // Null keeps the state in memory alone.

    // Called in order, on any thread, under the coordinator's lock: it must not block or call back.
    std::function<void(absl::Time, const Event&)> on_event;
    // All workers of `--restart all` have gone, and start again once this returns. With storage it
    // may block. It must not call back.
    std::function<void()> on_fresh_start;
    bool in_first_agent = false;  // In the `muster run` of node 0, and not elected.
  };

  // The way to one member or agent. Its methods are called as `on_event` is, under the same rules.
  template <typename Message>
  class Sink {
   public:
    virtual ~Sink() = default;
    virtual void Send(const Message& message) = 0;
    virtual void Close() = 0;  // After what was sent.
  };
  using Connection = Sink<CoordinatorMessage>;
  using AgentConnection = Sink<agents::AgentUpdate>;

  static absl::StatusOr<std::unique_ptr<QuorumService>> Start(Options options);
  QuorumService(const QuorumService&) = delete;
  QuorumService& operator=(const QuorumService&) = delete;
  ~QuorumService();

  // `connection` must stay valid until Detach() returns.
  ConnectionId Attach(Connection& connection);
  ConnectionId Attach(AgentConnection& connection);
  void Receive(ConnectionId from, const MemberMessage& message);
  void Receive(ConnectionId from, const agents::AgentMessage& message);
  void Detach(ConnectionId connection);

  // Has replicas leave after their next step, restart or give their stacks, and returns which.
  // Fails as ChooseReplicas() does.
  absl::StatusOr<std::vector<ReplicaId>> Operate(const agents::OperatorRequest& request);

  // Returns once every input so far has had its effects, or never will.
  void Flush();

  absl::Duration heartbeat_timeout() const { return options_.quorum.heartbeat_timeout; }
  JobStatus status() const;
  status::Report report() const;                        // Those parts of one that it knows.
  std::vector<int> Dependents(bool or_expected) const;  // As in AgentMachine.

  // Not OK once the state could not be stored, or another may have been elected. From then on the
  // coordinator acts as if it were down, which a running quorum survives.
  absl::Status health() const;

 private:
  using Input = std::function<void(absl::Time now)>;

  struct Write {
    std::function<absl::Status()> run;  // Without the lock.
    std::function<void()> then;
  };

  QuorumService(Options options, JobMachine machine);

  // The caller of these holds the lock.
  bool IsHealthy();
  void StepDown(const absl::Status& why);
  bool Accepts(ConnectionId from);
  void Submit(Input input);
  void RunInputs();
  void ApplyEffects(absl::Time now, Effects effects);
  void ApplyEffects(absl::Time now, agents::Effects effects);
  void Publish(absl::Time now, const std::vector<Event>& events);
  void CloseConnection(ConnectionId id);
  void Forget(ConnectionId id);  // Its connection has closed.
  void WatchDelays(absl::Time now);
  void RunTimer();

  const Options options_;

  mutable std::mutex mutex_;
  JobMachine machine_;
  agents::AgentMachine agents_;
  status::RecoveryTracker tracker_;
  status::DelayWatch delays_;
  absl::Time next_delay_watch_ = absl::InfinitePast();
  std::deque<Input> inputs_;
  std::optional<Write> write_;
  // A connection is null from its Detach() until its last inputs have had their turn.
  std::unordered_map<ConnectionId, Connection*> connections_;
  std::unordered_map<ConnectionId, AgentConnection*> agent_connections_;
  std::uint64_t last_connection_ = 0;
  HeartbeatLoad load_;
  absl::Status health_;
  absl::Time wake_at_ = absl::InfinitePast();
  bool stopping_ = false;
  std::condition_variable timer_changed_;
  std::condition_variable written_;
  std::thread timer_;
};

}  // namespace muster
