#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "protocol/quorum/job_machine.h"
#include "simulator/checker.h"
#include "simulator/world.h"

namespace muster::sim {

// One stream between a worker and the coordinator.
struct Stream {
  ConnectionId id = {};
  ReplicaId replica = {};
  int stage = 0;
  std::function<void(const CoordinatorMessage&)> deliver;
  std::function<void()> hang_up;
  bool reset = false;  // What is still in flight is lost.
  absl::Time last_up;
  absl::Time last_down;
};

struct Exit {
  ReplicaId replica = {};
  LaunchId launch = {};
  bool vacates = false;  // Its host was taken out.
  bool restarting = false;
};

// The coordinator's process, its disk, and the network that leads to it.
class CoordinatorProcess {
 public:
  CoordinatorProcess(World& world, std::deque<Checker>& checkers, Coverage& coverage,
                     std::function<void(const Event&)> on_event);

  // For workers. Dial() fails while the coordinator is down or out of reach.
  bool Dial(const std::shared_ptr<Stream>& stream);
  void Send(const std::shared_ptr<Stream>& stream, const MemberMessage& message);
  void Close(const std::shared_ptr<Stream>& stream);

  // A supervisor repeats this to each later run of the coordinator.
  void ConfirmExit(const Exit& exit);
  void ReplaceHost(ReplicaId replica);  // Its rank is vacant no more.

  void Drain(ReplicaId replica);

  // Faults.
  void Crash();
  void FailOver();  // The leader falls silent for good, and a standby has its disk after a lease.
  void Reset(const std::shared_ptr<Stream>& stream);
  void Partition(ReplicaId replica, bool upwards, absl::Time until) {
    cut_until_[{replica, upwards}] = until;
  }

  bool forgot_a_finish() const { return forgot_a_finish_; }

 private:
  void Boot();
  void Apply(const Effects& effects);
  void Audit(const Effects& effects);
  void AuditBriefing();
  void Deliver(const std::shared_ptr<Stream>& stream, const CoordinatorMessage& message);
  void Report(const Exit& exit);
  absl::Time Arrival(Stream& stream, bool upwards);

  World& world_;
  std::deque<Checker>& checkers_;  // By stage.
  Coverage& coverage_;
  std::function<void(const Event&)> on_event_;

  std::optional<JobMachine> machine_;
  std::optional<DurableState> disk_;
  bool forgot_a_finish_ = false;
  absl::Time timer_ = absl::InfiniteFuture();
  std::uint64_t last_stream_ = 0;
  int audits_ = 0;
  std::map<ConnectionId, std::shared_ptr<Stream>> streams_;
  std::map<std::pair<ReplicaId, bool>, absl::Time> cut_until_;  // By replica and direction.
  std::vector<Exit> exits_;
};

}  // namespace muster::sim
