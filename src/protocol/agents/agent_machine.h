#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "protocol/agents/messages.h"
#include "protocol/quorum/job_machine.h"

namespace muster::fleet {

// What the caller must do next, in the order of the fields.
struct Effects {
  bool fresh_start = false;  // Every process of the last attempt has gone.
  bool new_run = false;      // The exits so far were those of a run that formed no quorum.
  std::vector<std::pair<ConnectionId, News>> send;
  std::vector<ConnectionId> close;
  std::vector<Event> events;
  std::vector<ExitReport> exits;  // For the quorum machine.
};

// The coordinator's side of a job's hosts: their numbers, when their workers start, and what each
// needs to hear of the job. It has no socket, thread or clock. Not thread-safe.
class FleetMachine {
 public:
  // `job` must outlive it. `in_first_host`: it runs in the `muster run` of host 0.
  FleetMachine(const QuorumOptions& rules, const JobMachine& job, bool in_first_host = false)
      : rules_(rules), job_(job), in_first_host_(in_first_host) {}

  [[nodiscard]] Effects Receive(absl::Time now, ConnectionId from, const HostMessage& message);
  void Disconnected(absl::Time now, ConnectionId connection);
  [[nodiscard]] Effects Tick(absl::Time now);  // Several times in each heartbeat timeout.

  // Passes the events on, each to the hosts that it concerns.
  [[nodiscard]] Effects Spread(const std::vector<Event>& events);

  // Has their hosts restart these replicas no more.
  [[nodiscard]] Effects Drain(const std::vector<ReplicaId>& replicas);

  bool IsDrained(ReplicaId replica) const;  // And its process may still be running.
  bool restarts_all() const { return shape_ && shape_->restart_all; }
  std::string waiting() const { return hosts_.empty() ? "" : plan_.waiting; }
  std::vector<HostStatus> status() const;

  // The hosts that are present, or that the job starts with and that have not come yet.
  std::vector<int> Dependants(bool or_expected) const;

 private:
  enum class State : std::uint8_t { kPresent, kLost, kLeft };

  struct Host {
    Arrival arrival;
    std::optional<ConnectionId> connection;
    State state = State::kPresent;
    absl::Time lost_at;  // Unless it is heard from.
    std::optional<Standing> standing;
    absl::btree_set<ReplicaId> drained;
    bool done = false;                   // Its workers have all ended cleanly.
    absl::btree_set<ReplicaId> retired;  // It starts these no more.
  };

  void Admit(absl::Time now, ConnectionId from, Arrival arrival);
  void ForgetEndedRun(const Arrival& arrival);
  bool AllHaveLeft() const;
  std::vector<int> Absent() const;
  void ReportExits(int node, const Host& host, bool restarting, bool vacates);
  absl::Status CheckShape(Arrival& arrival) const;
  int ChooseNode(int workers) const;
  void Handle(int node, Host& host, const Arrival& arrival);
  void Handle(int node, Host& host, const Standing& standing);
  void Handle(int node, Host& host, const ExitReport& report);
  void Handle(int node, Host& host, const Farewell& farewell);
  void Depart(int node, Host& host, State state);
  void Detach(Host& host);
  void Restart(int attempt, const std::string& reason);
  void Replan();
  void ReplanAttempt();
  void ReplanEnd();
  void Brief(int node, const Host& host);
  Effects End();
  ReplicaId FirstRank(int node) const { return ReplicaId{node * shape_->workers}; }
  int NodeOf(ReplicaId rank) const { return Raw(rank) / shape_->workers; }
  std::optional<Event> ShareOf(const Event& event, int node) const;

  const QuorumOptions rules_;
  const JobMachine& job_;
  const bool in_first_host_;
  std::optional<Arrival> shape_;  // The first host's, which the others must match.
  absl::btree_map<int, Host> hosts_;
  absl::btree_map<ConnectionId, int> connections_;
  Plan plan_;
  Plan announced_;
  QuorumId committed_ = {};  // The last quorum whose first commit was passed on.
  absl::Time last_tick_ = absl::InfiniteFuture();
  Effects effects_;
};

// "host 3" or "hosts 0-2, 5", from ascending numbers.
std::string HumanHosts(const std::vector<int>& nodes);

}  // namespace muster::fleet
