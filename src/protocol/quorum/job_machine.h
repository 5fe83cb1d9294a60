#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "protocol/quorum/quorum_machine.h"

namespace muster {

// A job's stages, one for each Replica that its program runs in turn. Each has a QuorumMachine,
// which stays after its finish for the restarted workers that pass through it. The methods are
// that class's, and those that report are of the stage that the job is at.
class JobMachine {
 public:
  static absl::StatusOr<JobMachine> Create(absl::Time now, const QuorumOptions& options,
                                           std::uint64_t origin,
                                           const std::optional<DurableState>& stored);

  [[nodiscard]] Effects Receive(absl::Time now, ConnectionId from, const MemberMessage& message);
  [[nodiscard]] Effects Disconnected(absl::Time now, ConnectionId connection);
  [[nodiscard]] Effects ConfirmExit(absl::Time now, ReplicaId replica, LaunchId launch,
                                    bool restarting);
  void Vacate(ReplicaId replica);
  void ForgetExits();
  [[nodiscard]] Effects Drain(absl::Time now, const std::vector<ReplicaId>& replicas);
  [[nodiscard]] Effects Restart(absl::Time now, const std::vector<ReplicaId>& replicas);
  [[nodiscard]] Effects AskForStacks(absl::Time now, const std::vector<ReplicaId>& replicas);
  [[nodiscard]] Effects Tick(absl::Time now);
  void NoteStored(absl::Time now) { stages_.at(current_).machine.NoteStored(now); }

  JobStatus status() const { return current().status(); }
  JobStatus status(ReplicaId first, int count) const { return current().status(first, count); }
  std::int64_t step() const { return current().step(); }
  bool started() const { return highest_id_ != QuorumId{}; }
  std::uint64_t run() const { return current().run(); }
  const ReplicaTable& replica_table() const { return current().replica_table(); }

 private:
  struct Stage {
    QuorumMachine machine;
    DurableState stored;
    absl::Time wake_at = absl::InfinitePast();
  };
  using Input = absl::FunctionRef<Effects(QuorumMachine&)>;

  JobMachine() = default;

  const QuorumMachine& current() const { return stages_.at(current_).machine; }
  Stage& Open(absl::Time now, int number);
  void Run(absl::Time now, Stage& stage, Input input);
  Effects End();
  void FindCurrent();

  std::map<int, Stage> stages_;  // Stage 0 is always there.
  absl::btree_map<ConnectionId, int> connections_;
  int current_ = 0;
  QuorumId highest_id_ = {};
  bool changed_ = false;  // What is to be stored.
  Effects effects_;
};

}  // namespace muster
