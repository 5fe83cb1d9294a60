#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "coordinator/core/quorum_service.h"
#include "protocol/agents/messages.h"
#include "rpc/client/stream_link.h"

namespace muster::launch {

// An agent's connection to the coordinator, whether that is in this process or across the network.
// It says again whatever an outage may have lost. For one thread, beside its own.
class AgentClient final : private QuorumService::AgentConnection, private StreamLink::Handler {
 public:
  struct State {
    std::optional<agents::Admission> admission;
    agents::HeartbeatResponse response;
    std::optional<SocketAddress> coordinator;  // Where it last answered, if in another process.
    absl::Status outage;                       // Why there is no connection.
    absl::Time lost_at;                        // When that began.
    absl::Status refusal;                      // There will be none again.
  };

  struct Updates {
    std::vector<std::pair<absl::Time, Event>> events;
    std::optional<JobStatus> job;  // Of a heartbeat response. It is no newer than the events.
    bool returned = false;         // From an outage.
  };

  // Adds to the eventfd `wake` when there are updates, or the state has changed.
  AgentClient(agents::AgentRegistration registration, absl::Duration heartbeat_timeout, int wake);
  AgentClient(const AgentClient&) = delete;
  AgentClient& operator=(const AgentClient&) = delete;
  ~AgentClient() override { Leave({}); }

  // One of these two comes first. `service` must outlive the client.
  void Attach(QuorumService& service);
  void Dial(const std::vector<HostPort>& coordinators, const Credential& credential);

  State state() const;
  JobStatus job();  // Across the network, as of the last heartbeat response.
  Updates TakeUpdates();

  void Report(agents::AgentHeartbeat heartbeat);  // It fills in the number.
  void ConfirmExit(const agents::ExitReport& report);

  // Returns once all that the coordinator knew before this call has come, or it seems to be away.
  void CatchUp();

  void Leave(const agents::AgentLeave& leave);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void Send(const agents::AgentUpdate& update) override;
  void Close() override;
  void OnConnected(const SocketAddress& coordinator) override;
  absl::StatusOr<bool> OnBytes(const std::string& bytes) override;
  bool OnDisconnected(const absl::Status& why) override;
  absl::Time OnTick() override;

  void Take(const agents::Admission& admission);
  void Take(const agents::HeartbeatResponse& response);
  void Take(const Event& event);
  void Take(const Refusal& refusal);
  void Register(Lock& lock);
  void SendHeartbeat(Lock& lock);
  void Post(Lock& lock, const agents::AgentMessage& message);

  const int wake_;
  QuorumService* own_ = nullptr;
  ConnectionId connection_ = {};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  agents::AgentRegistration registration_;
  agents::AgentHeartbeat heartbeat_;
  std::map<ReplicaId, std::deque<agents::ExitReport>> exits_;  // The last few of each.
  State state_;
  Updates updates_;
  bool open_ = false;
  bool admitted_ = false;  // On this connection.
  bool late_ = false;      // An answer is overdue.
  bool polling_ = false;
  absl::Status close_reason_;  // Why the coordinator, or this end, is about to hang up.
  absl::Duration heartbeat_timeout_;
  absl::Time last_heard_;
  absl::Time next_heartbeat_;
  absl::Time displaced_since_ = absl::InfiniteFuture();
  std::unique_ptr<StreamLink> link_;
};

}  // namespace muster::launch
