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

// A host's line to the coordinator, whether that is in this process or across the network. It says
// again whatever an outage may have lost. For one thread, beside its own.
class Liaison final : private Coordinator::HostConnection, private StreamLink::Handler {
 public:
  struct State {
    std::optional<fleet::Admission> admission;
    fleet::Briefing briefing;
    std::optional<SocketAddress>
        coordinator;       // Where it last answered, unless it is in this process.
    absl::Status outage;   // Why there is no line.
    absl::Time lost_at;    // When that began.
    absl::Status refusal;  // There will be none again.
  };

  struct Mail {
    std::vector<std::pair<absl::Time, Event>> events;
    std::optional<JobStatus> job;  // If there was a briefing. It is no newer than the events.
    bool returned = false;         // From an outage.
  };

  // Adds to the eventfd `wake` when there is mail, or the state has changed.
  Liaison(fleet::Arrival arrival, absl::Duration heartbeat_timeout, int wake);
  Liaison(const Liaison&) = delete;
  Liaison& operator=(const Liaison&) = delete;
  ~Liaison() override { Leave({}); }

  // One of these two comes first. `coordinator` must outlive the liaison.
  void Attach(Coordinator& coordinator);
  void Dial(std::vector<HostPort> coordinators, const std::string& token);

  State state() const;
  JobStatus job();  // Across the network, as of the last briefing.
  Mail TakeMail();

  void Report(fleet::Standing standing);  // It fills in the number.
  void ConfirmExit(const fleet::ExitReport& report);

  // Returns once all that the coordinator knew before this call has come, or it seems to be away.
  void CatchUp();

  void Leave(const fleet::Farewell& farewell);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void Send(const fleet::News& news) override;
  void Close() override;
  void OnConnected(const SocketAddress& coordinator) override;
  absl::StatusOr<bool> OnBytes(const std::string& bytes) override;
  bool OnDisconnected(const absl::Status& why) override;
  absl::Time OnTick() override;

  void Take(const fleet::Admission& admission);
  void Take(const fleet::Briefing& briefing);
  void Take(const Event& event);
  void Take(const Refusal& refusal);
  void Introduce(Lock& lock);
  void Pulse(Lock& lock);
  void Post(Lock& lock, const fleet::HostMessage& message);

  const int wake_;
  Coordinator* own_ = nullptr;
  ConnectionId connection_ = {};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  fleet::Arrival arrival_;
  fleet::Standing standing_;
  std::map<ReplicaId, std::deque<fleet::ExitReport>> exits_;  // The last few of each.
  State state_;
  Mail mail_;
  bool open_ = false;
  bool admitted_ = false;  // On this line.
  bool late_ = false;      // An answer is overdue.
  bool polling_ = false;
  absl::Status objection_;  // Why the coordinator, or this end, is about to hang up.
  absl::Duration heartbeat_timeout_;
  absl::Time last_heard_;
  absl::Time next_pulse_;
  absl::Time displaced_since_ = absl::InfiniteFuture();
  std::unique_ptr<StreamLink> link_;
};

}  // namespace muster::launch
