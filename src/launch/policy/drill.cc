#include "launch/policy/drill.h"

#include <algorithm>
#include <csignal>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/time.h"
#include "launch/policy/exit.h"

namespace muster::launch {
namespace {

constexpr absl::Duration kRetry = absl::Milliseconds(20);
// A victim that cannot be spared for this long gives way to another, so the drill goes on.
constexpr absl::Duration kMaxWaitForVictim = absl::Seconds(10);

}  // namespace

Drill::Drill(const RunOptions& options, SupervisorEnv& env)
    : options_(options),
      fewest_(options.quorum.shrink_only ? options.quorum.min_replicas
                                         : static_cast<int>(!options.has_replicas_elsewhere())),
      env_(env),
      random_(options_.drill.seed),
      startup_grace_(options.replicas()) {
  if (options_.drill.kind == DrillKind::kNone) return;
  if (options.replicas() <= fewest_) {
    GiveUp();
    return;
  }
  env_.Log(LogInfo, absl::StrFormat("drill: %s for one worker every %s, with --drill-seed %d",
                                    SignalName(signal()), HumanDuration(options_.drill.interval),
                                    options_.drill.seed));
  wake_at_ = env_.Now() + options_.drill.interval;
}

int Drill::signal() const { return options_.drill.kind == DrillKind::kStop ? SIGSTOP : SIGKILL; }

void Drill::OnEvent(absl::Time time, const Event& event) {
  any_connected_ |= std::holds_alternative<event::Connected>(event);
  const auto* commit = std::get_if<event::Committed>(&event);
  if (commit == nullptr || !injection_ || commit->quorum <= injection_->quorum) return;
  // However short the interval, the job gets to run for as long as the fault held it up.
  wake_at_ = std::max(injection_->time + options_.drill.interval, time + (time - injection_->time));
  injection_.reset();
}

std::optional<ReplicaId> Drill::Tick(std::span<const SupervisedReplica> replicas) {
  const absl::Time now = env_.Now();
  if (now < wake_at_) return std::nullopt;
  if (any_connected_ && std::ranges::count_if(replicas, &SupervisedReplica::is_active) <= fewest_) {
    wake_at_ = absl::InfiniteFuture();
    if (!env_.Status().finished) GiveUp();
    return std::nullopt;
  }
  if (!victim_ || !replicas[options_.ReplicaOf(*victim_)].is_active() ||
      now > drawn_at_ + kMaxWaitForVictim) {
    Draw(replicas);
  }
  wake_at_ = now + kRetry;
  const JobStatus job = env_.Status();
  if (!victim_ || !CanSpare(*victim_, replicas, job)) return std::nullopt;

  env_.Log(LogInfo,
           absl::StrFormat("drill: sending %s to rank %d", SignalName(signal()), Raw(*victim_)));
  if (any_connected_) {
    injection_ = {.time = now, .quorum = job.quorum};
    wake_at_ = absl::InfiniteFuture();
  } else {
    const int index = options_.ReplicaOf(*victim_);
    startup_grace_[index] = 2 * (now - replicas[index].start_at);
    wake_at_ = now + options_.drill.interval;
  }
  return std::exchange(victim_, std::nullopt);
}

void Drill::Draw(std::span<const SupervisedReplica> replicas) {
  std::vector<ReplicaId> ranks;
  for (const SupervisedReplica& replica : replicas) {
    if (!replica.is_active()) continue;
    for (int shard = 0; shard < options_.local_shards(); ++shard) {
      ranks.push_back(ReplicaId{Raw(replica.rank) + options_.first_shard() + shard});
    }
  }
  victim_.reset();
  if (!ranks.empty()) victim_ = ranks[random_() % ranks.size()];
  drawn_at_ = env_.Now();
}

bool Drill::CanSpare(ReplicaId rank, std::span<const SupervisedReplica> replicas,
                     const JobStatus& job) const {
  const SupervisedReplica& victim = replicas[options_.ReplicaOf(rank)];
  if (!victim.healthy() || !victim.shards.running(Raw(rank) - Raw(victim.rank)) || job.finished) {
    return false;
  }
  // Agents inject faults without a word to each other, so none relies on a higher one.
  if (any_connected_)
    return victim.committed && (job.held_below || AnotherHoldsState(victim, replicas, job));
  // A program that never connects shows no progress, and may begin again from nothing. Each start
  // lives twice as long as the last, so that one of them reaches the end.
  return job.replicas.empty() &&
         env_.Now() >= victim.start_at + startup_grace_[options_.ReplicaOf(rank)];
}

void Drill::GiveUp() {
  env_.Log(LogWarning,
           fewest_ > 1
               ? "drill: with --shrink-only, another victim would leave fewer than "
                 "--min-replicas, so the drill does nothing more"
               : "drill: there is only one replica, and the last holder of the state is never "
                 "hit, so the drill does nothing; it needs two replicas or more");
}

}  // namespace muster::launch
