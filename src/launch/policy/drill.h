#pragma once

#include <optional>
#include <random>
#include <span>
#include <vector>

#include <absl/time/time.h>

#include "launch/options.h"
#include "launch/policy/supervised_replica.h"
#include "launch/policy/supervisor_env.h"

namespace muster::launch {

// Chooses whom `--drill` hits, and when. The seed fixes the order of victims: one that cannot be
// spared yet is waited for, not passed over.
class Drill {
 public:
  Drill(const RunOptions& options, SupervisorEnv& env);  // Both must outlive it.

  void OnEvent(absl::Time time, const Event& event);

  // The rank that the caller must now hit with signal(), if any.
  std::optional<ReplicaId> Tick(std::span<const SupervisedReplica> replicas);

  absl::Time wake_at() const { return wake_at_; }
  int signal() const;

 private:
  // The latest fault, until the job has committed a step after it.
  struct Injection {
    absl::Time time;
    QuorumId quorum;
  };

  void Draw(std::span<const SupervisedReplica> replicas);
  bool CanSpare(ReplicaId rank, std::span<const SupervisedReplica> replicas,
                const JobStatus& job) const;
  void GiveUp();

  const RunOptions& options_;
  int fewest_;  // How many of this node's replicas must stay in the job.
  SupervisorEnv& env_;
  std::mt19937_64 random_;  // The standard fixes its output, unlike that of the distributions.
  absl::Time wake_at_ = absl::InfiniteFuture();
  std::optional<ReplicaId> victim_;
  absl::Time drawn_at_;
  std::optional<Injection> injection_;
  bool any_connected_ = false;
  std::vector<absl::Duration> startup_grace_;  // By replica, while no worker has connected.
};

}  // namespace muster::launch
