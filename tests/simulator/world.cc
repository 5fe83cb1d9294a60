#include "simulator/world.h"

#include <algorithm>

namespace muster::sim {

World::World(std::uint64_t seed, std::ostream* trace) : random_(seed), trace_(trace) {
  QuorumOptions& quorum = plan_.quorum;
  plan_.replicas = Between(1, Chance(2) ? 20 : 6);
  plan_.ranks_per_replica = Chance(20) ? Between(2, 3) : 1;
  quorum.expected_replicas = plan_.replicas * plan_.ranks_per_replica;
  quorum.min_replicas = Chance(70) ? 1 : Between(1, plan_.replicas);
  quorum.max_replicas = Chance(80) ? 0 : Between(quorum.min_replicas, plan_.replicas);
  quorum.heartbeat_timeout = absl::Seconds(1);
  quorum.join_timeout = Chance(50) ? absl::Milliseconds(Between(0, 300)) : absl::Seconds(3);
  quorum.step_timeout = absl::Seconds(3);
  // A job of a few replicas goes the ways of a large one.
  if (Chance(30)) quorum.largest_small_job = Between(1, 3);
  quorum.pause_per_replica = UpTo(absl::Milliseconds(10));
  plan_.supervised = Chance(60);
  // With nobody to confirm an exit, only this lets a job get past the loss of every holder.
  if (!plan_.supervised || Chance(20)) quorum.rollback_after = absl::Seconds(Between(2, 6));
  plan_.amnesia = Chance(30);

  plan_.steps = Between(1, Chance(15) ? 48 : 16);
  plan_.micro_batches = Between(1, 12);
  plan_.keep_percent = Chance(70) ? (Chance(70) ? 100 : Between(1, 99)) : 0;
  plan_.noise_percent = Chance(50) ? Plan::kUsualNoise : 99;
  plan_.learners = Chance(70);
  plan_.misreplay_percent = Chance(20) ? Between(1, 50) : 0;
  plan_.longest_step = absl::Milliseconds(Between(5, 400));
  plan_.collective_timeout = absl::Seconds(Between(1, 5));
  plan_.quorum_timeout = absl::Minutes(1);
  plan_.calm_from = now_ + absl::Seconds(Between(1, 20));
  plan_.between_faults = absl::Milliseconds(Between(50, 2000));
  plan_.ambush_percent = Between(0, 15);
  plan_.veto_percent = Chance(30) ? Between(1, Chance(10) ? 70 : 10) : 0;
  plan_.skip_percent = Chance(50) ? Between(1, 15) : 0;
  plan_.checkpoint_every = Chance(60) ? Between(1, 5) : 0;
  plan_.drift_percent = Chance(50) ? Between(1, 20) : 0;
  plan_.echo_percent = Chance(30) ? Between(1, 30) : 0;
  for (int count = Between(1, 24); count > 0; --count) {
    plan_.mix.push_back(static_cast<FaultKind>(Between(0, Raw(FaultKind::kReplaceAlive))));
  }

  // A restarted worker passes through a stage by its final checkpoint, and the coordinator's
  // record.
  if (plan_.checkpoint_every > 0 && !plan_.amnesia) plan_.stages = Between(1, 3);
  if (Chance(40)) plan_.early_end = static_cast<EarlyEnd>(Between(1, Raw(EarlyEnd::kBreak)));
  plan_.early_step = Between(1, static_cast<int>(plan_.steps));
  plan_.stopper = AnyReplica();
  plan_.compare_every = Between(1, 8);
  plan_.full_disk_percent = Chance(10) ? Between(1, 100) : 0;
  if (Chance(35)) plan_.irreversible_percent = Chance(60) ? 100 : Between(10, 90);
  plan_.only_damage = plan_.replicas > 1 && Chance(15);
  if (!plan_.only_damage) return;
  // This stop leaves the other members behind, so the last state has none to be compared with.
  if (plan_.early_end == EarlyEnd::kStopAfterCommit) plan_.irreversible_percent = 0;
  plan_.mix = {FaultKind::kDamage};
  plan_.ambush_percent = plan_.veto_percent = plan_.drift_percent = 0;
  plan_.collective_timeout = quorum.join_timeout = quorum.heartbeat_timeout = absl::Seconds(5);
  quorum.rollback_after = absl::InfiniteDuration();
}

Clock::Clock(World& world)
    : world_(world),
      origin_(absl::UnixEpoch() + absl::Hours(world.Between(1, 1000))),
      percent_(100 + world.Between(-world.plan().drift_percent, world.plan().drift_percent)) {}

absl::Time Clock::WhenItShows(absl::Time time) const {
  return absl::UnixEpoch() + (time - origin_) * 100 / percent_ + absl::Nanoseconds(1);
}

int World::Between(int low, int high) {
  return low + static_cast<int>(random_() % static_cast<std::uint64_t>(high - low + 1));
}

absl::Duration World::UpTo(absl::Duration longest) { return longest * Between(1, 1000) / 1000; }

absl::Duration World::Latency() {
  return UpTo(stormy() && Chance(5) ? absl::Milliseconds(400) : absl::Milliseconds(3));
}

void World::At(absl::Time time, std::function<void()> action) {
  agenda_.emplace(std::max(time, now_), std::move(action));
}

void World::After(absl::Duration delay, std::function<void()> action) {
  At(now_ + delay, std::move(action));
}

void World::RunNext() {
  if (agenda_.empty()) {
    Violate("the job has not ended, and nothing is left to happen");
    return;
  }
  const auto next = agenda_.extract(agenda_.begin());
  now_ = next.key();
  next.mapped()();
}

void World::Violate(std::string promise) {
  Trace([&] { return "VIOLATION: " + promise; });
  if (!violation_) violation_ = std::move(promise);
}

}  // namespace muster::sim
