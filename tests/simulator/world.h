#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <ostream>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "base/ids.h"
#include "protocol/quorum/options.h"

namespace muster::sim {

enum class FaultKind : std::uint8_t {
  kCrash,
  kMassCrash,
  kFreeze,
  kHang,
  kStreamReset,
  kLeave,
  kDrain,
  kCoordinatorCrash,
  kFailover,
  kCutLink,
  kCutOff,
  kSplit,
  kDamage,
  kError,
  kTerminateAll,
  kSlowDown,
  kReplaceAlive,
};

// How the program ends a stage before its last step.
enum class EarlyEnd : std::uint8_t { kNone, kStopBeforeCommit, kStopAfterCommit, kBreak };

// The job and its faults, all drawn from the seed.
struct Plan {
  static constexpr int kUsualNoise = 25;

  QuorumOptions quorum;
  int replicas = 0;
  int ranks_per_replica = 1;
  std::int64_t steps = 0;
  int stages = 1;
  EarlyEnd early_end = EarlyEnd::kNone;
  std::int64_t early_step = 0;
  ReplicaId stopper = {};
  int checkpoint_every = 0;  // Zero for no folder.
  int compare_every = 1;
  int irreversible_percent = 0;  // The chance that a member changes its state before a commit.
  int micro_batches = 1;
  int keep_percent = 0;   // The chance that a member keeps its work after a failure.
  int noise_percent = 0;  // By which a member's pace may vary.
  bool learners = false;
  int misreplay_percent = 0;  // The chance that a learner's update is not the members'.
  absl::Duration longest_step;
  absl::Duration collective_timeout;
  absl::Duration quorum_timeout;

  bool supervised = false;  // Exits are confirmed, and the evicted are killed.
  bool amnesia = false;     // The coordinator may restart without its disk.

  absl::Time calm_from;  // No fault starts after this.
  absl::Duration between_faults;
  std::vector<FaultKind> mix;  // Each fault is one of these, so some come often and others never.
  int drift_percent = 0;       // The most that a worker's clock gains or loses.
  int echo_percent = 0;        // The chance that a message comes twice.
  int ambush_percent = 0;      // The chance of a fault at each delicate moment, such as a vote.
  int veto_percent = 0;
  int skip_percent = 0;
  int full_disk_percent = 0;
  bool only_damage = false;  // Then nothing can keep it from being noticed.
};

// The clock, the dice and the verdict of one run.
class World {
 public:
  World(std::uint64_t seed, std::ostream* trace);

  const Plan& plan() const { return plan_; }
  absl::Time now() const { return now_; }
  bool stormy() const { return now_ < plan_.calm_from; }

  // These give the same on every standard library.
  std::uint64_t Id() { return random_() | 1U; }
  int Between(int low, int high);
  bool Chance(int percent) { return Between(0, 99) < percent; }
  absl::Duration UpTo(absl::Duration longest);
  absl::Duration Latency();  // Mostly short, with a long tail.
  ReplicaId AnyReplica() { return Replica(Between(0, plan_.replicas - 1)); }
  ReplicaId Replica(int index) const { return ReplicaId{index * plan_.ranks_per_replica}; }
  int Copies() { return stormy() && Chance(plan_.echo_percent) ? 2 : 1; }
  bool Ambush() { return stormy() && Chance(plan_.ambush_percent); }

  void At(absl::Time time, std::function<void()> action);
  void After(absl::Duration delay, std::function<void()> action);
  void RunNext();

  // `line` is called only when tracing.
  template <typename Line>
  void Trace(const Line& line) {
    if (trace_ != nullptr) *trace_ << absl::FormatTime("%M:%E4S ", now_, {}) << line() << "\n";
  }

  void Violate(std::string promise);
  const std::optional<std::string>& violation() const { return violation_; }

 private:
  std::mt19937_64 random_;
  std::ostream* trace_;
  absl::Time now_ = absl::UnixEpoch();
  Plan plan_;
  std::multimap<absl::Time, std::function<void()>> agenda_;  // Equal times keep their order.
  std::optional<std::string> violation_;
};

// A process's own clock.
class Clock {
 public:
  explicit Clock(World& world);

  absl::Time now() const { return origin_ + (world_.now() - absl::UnixEpoch()) * percent_ / 100; }
  absl::Time WhenItShows(absl::Time time) const;  // On the world's clock.

 private:
  const World& world_;
  absl::Time origin_;
  int percent_;
};

}  // namespace muster::sim
