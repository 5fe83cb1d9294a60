#include "protocol/status/recovery_tracker.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "base/variants.h"

namespace muster::status {
namespace {

constexpr absl::Duration kSampleInterval = absl::Seconds(1);
constexpr absl::Duration kRateWindow = absl::Seconds(10);

template <typename T>
void Keep(std::deque<T>& latest, T item, std::size_t most) {
  if (latest.size() == most) latest.pop_front();
  latest.push_back(std::move(item));
}

}  // namespace

std::optional<double> Progress::goodput() const {
  if (elapsed <= absl::ZeroDuration()) return std::nullopt;
  return std::clamp(1 - absl::FDivDuration(lost, elapsed), 0.0, 1.0);
}

std::optional<Timeline> RecoveryTracker::Note(absl::Time now, const Event& event) {
  // Each member has these, and they would crowd the rest out.
  const bool routine = IsOneOf<event::Committed>(event) ||
                       (IsOneOf<event::Connected, event::Healed>(event) && !began_);
  if (!routine)
    Keep(timeline_, {now, NameOf(event), Describe(event), IsTrouble(event)}, kMostEntries);
  std::visit([&](const auto& which) { On(now, which); }, event);

  const auto* commit = std::get_if<event::Committed>(&event);
  const auto open = commit != nullptr ? absent_.find(commit->replica) : absent_.end();
  if (open == absent_.end()) return std::nullopt;
  // Otherwise the commit is from before the failure.
  const auto& phases = open->second.phases;
  if (!phases[Recovery::kRestart] && !phases[Recovery::kQuorum]) return std::nullopt;
  Timeline recovery = std::move(absent_.extract(open).mapped());
  if (recovery.left) return std::nullopt;
  recovery.phases[Recovery::kFirstCommit] = now - recovery.phase_began;
  ++totals_.recoveries;
  for (std::size_t i = 0; i < recovery.phases.size(); ++i) {
    totals_.phases[i] += recovery.phases[i].value_or(absl::ZeroDuration());
  }
  Keep<Recovery>(recoveries_, recovery, kMostRecoveries);
  return recovery;
}

void RecoveryTracker::NoteStep(absl::Time now, std::int64_t step) {
  if (!began_ || (!samples_.empty() && samples_.back().step == step)) return;
  // The last one is always the newest, and stays once it is far enough from the one before.
  if (samples_.size() > 1 &&
      samples_.back().time - samples_.rbegin()[1].time < kSampleInterval / 2) {
    samples_.pop_back();
  }
  Keep(samples_, {now, step}, kMostSamples);
}

void RecoveryTracker::NoteDelay(absl::Time now, const Delay& delay) {
  const absl::Duration passed = now - std::exchange(delay_noted_, now).value_or(now);
  if (!began_) return;
  if (delay.stuck_since && !halted_) {
    Halt(*delay.stuck_since);
    halted_by_stuck_ = true;
  } else if (!delay.stuck_since && std::exchange(halted_by_stuck_, false)) {
    lost_ += HaltedFor(now);
    halted_.reset();
  } else if (!halted_) {
    lost_ += passed * delay.idle_share;
  }
}

void RecoveryTracker::RemoveMember(absl::Time now, ReplicaId replica, const std::string& cause,
                                   absl::Duration unnoticed) {
  if (members_.erase(replica) == 0) return;
  // One that had not got as far as a commit is still on its way back from the last failure.
  if (absent_.contains(replica) && !absent_[replica].left) return;
  ++totals_.failures;
  const absl::Time noticed = break_ && unnoticed == absl::ZeroDuration() ? break_->time : now;
  absent_[replica] = {
      {.replica = replica, .cause = cause, .began = noticed - unnoticed, .phases = {unnoticed}},
      noticed,
      quorum_};
}

void RecoveryTracker::NoteFailure(ReplicaId replica, absl::Time began,
                                  std::optional<absl::Time> detected) {
  if (absent_.contains(replica) && absent_[replica].phases[Recovery::kQuorum]) Forget(replica);
  // The survivors may have gone on before the supervisor has seen the exit.
  RemoveMember(began, replica, "", {});
  Timeline& open = absent_.try_emplace(replica, Timeline{{replica, "", began}}).first->second;
  // A dying process closes its sockets before its parent hears of it.
  if (!detected && began - open.began < absl::Seconds(1)) began = std::min(began, open.began);
  if (open.survivors_resumed) *open.survivors_resumed += open.began - began;
  open.began = began;
  open.phase_began = detected.value_or(began);
  open.phases = {open.phase_began - began};
  open.left = false;
}

void RecoveryTracker::Halt(absl::Time since) {
  if (!began_) return;
  halted_by_stuck_ = false;
  if (!halted_) {
    const double rate = RateAt(samples_.empty() ? since : samples_.back().time);
    step_time_ = rate > 0 ? absl::Seconds(1 / rate) : absl::ZeroDuration();
  }
  halted_ = std::max(*began_, std::min(halted_.value_or(since), since));
}

// The step that ends a halt is work like any other.
absl::Duration RecoveryTracker::HaltedFor(absl::Time now) const {
  return halted_ ? std::max(now - *halted_ - step_time_, absl::ZeroDuration())
                 : absl::ZeroDuration();
}

void RecoveryTracker::On(absl::Time now, const event::Connected& event) {
  RemoveMember(now, event.replica, break_ ? break_->text : "it was restarted", {});
  const auto open = absent_.find(event.replica);
  if (open == absent_.end()) return;
  Timeline& recovery = open->second;
  const absl::Duration detection = *recovery.phases[Recovery::kDetection];
  recovery.phases = {detection, now - recovery.began - detection};
  recovery.phase_began = now;
}

void RecoveryTracker::On(absl::Time now, const event::Evicted& event) {
  if (!members_.contains(event.replica)) return;
  RemoveMember(now, event.replica, "it " + event.reason, event.unnoticed_for);
  Halt(now - event.unnoticed_for);
}

void RecoveryTracker::On(absl::Time now, const event::QuorumBroken& event) {
  break_ = {.time = now, .text = event.reason};
  Halt(now);
}

void RecoveryTracker::On(absl::Time now, const event::QuorumFormed& event) {
  ++totals_.quorums;
  ended_ = absl::InfiniteFuture();
  Halt(now);
  std::vector<ReplicaId> missing;
  std::ranges::set_difference(members_, event.members, std::back_inserter(missing));
  for (const ReplicaId replica : missing) {
    RemoveMember(now, replica, break_ ? break_->text : "it did not join the next quorum", {});
  }
  break_.reset();
  members_ = {event.members.begin(), event.members.end()};
  quorum_ = event.quorum;
  for (auto& [replica, open] : absent_) {
    if (open.last_quorum != QuorumId{} && !open.step) open.step = event.step;
    if (!members_.contains(replica) || open.phases[Recovery::kQuorum]) continue;
    open.phases[Recovery::kQuorum] = now - std::exchange(open.phase_began, now);
  }
}

void RecoveryTracker::On(absl::Time now, const event::Healed& event) {
  totals_.healed_bytes += event.bytes;
  const auto open = absent_.find(event.replica);
  if (open == absent_.end()) return;
  Timeline& recovery = open->second;
  recovery.phases[Recovery::kTransfer] =
      recovery.phases[Recovery::kTransfer].value_or(absl::ZeroDuration()) +
      (now - std::exchange(recovery.phase_began, now));
  // A learner has fetched the state before its quorum formed.
  if (auto& before = recovery.phases[Recovery::kQuorum]) {
    const absl::Duration early =
        std::clamp(event.duration - *recovery.phases[Recovery::kTransfer], absl::ZeroDuration(),
                   std::max(*before, absl::ZeroDuration()));
    *before -= early;
    *recovery.phases[Recovery::kTransfer] += early;
  }
  recovery.heal = event;
  recovery.bytes = event.bytes;
  recovery.sources = event.sources;
  std::ranges::sort(recovery.sources);
}

void RecoveryTracker::On(absl::Time now, const event::Committed& event) {
  if (!began_) began_ = now;
  // After a restart, this is how the coordinator learns who is in the quorum.
  if (totals_.quorums == 0 && !absent_.contains(event.replica)) members_.insert(event.replica);
  quorum_ = std::max(quorum_, event.quorum);
  // A report may come after the quorum's end.
  if (break_ || std::exchange(committed_, event.quorum) == event.quorum) return;
  lost_ += HaltedFor(now);
  halted_.reset();
  for (auto& [replica, open] : absent_) {
    if (!open.step || open.survivors_resumed) continue;
    // With no survivors, the first commit is that of a restarted replica that had none to heal
    // from.
    const bool alone = replica == event.replica && open.phases[Recovery::kQuorum] &&
                       !open.phases[Recovery::kTransfer];
    if (!alone) open.survivors_resumed = now - open.began;
  }
}

void RecoveryTracker::On(absl::Time now, const event::RolledBack& event) {
  ++totals_.rollbacks;
  Halt(now);
  lost_ += step_time_ * (event.from_step - event.to_step);
}

void RecoveryTracker::On(absl::Time now, const event::Left& event) {
  if (members_.erase(event.replica) == 0) return;
  const Recovery recovery = {
      .replica = event.replica, .began = now, .phases = {absl::ZeroDuration()}};
  absent_.try_emplace(event.replica, Timeline{recovery, now, quorum_, /*left=*/true});
}

// Whoever connects from now on is passing through, or starting the next stage.
void RecoveryTracker::On(absl::Time now, const event::Finished& /*event*/) {
  ended_ = now;
  members_.clear();
}

void RecoveryTracker::On(absl::Time now, const event::Failed& /*event*/) { ended_ = now; }

double RecoveryTracker::RateAt(absl::Time now) const {
  if (samples_.size() < 2) return 0;
  const Progress::Sample& last = samples_.back();
  // Steps are heard of now and then, so the time since the last counts only once one is overdue.
  const absl::Duration usual = std::max(last.time - samples_.rbegin()[1].time, kSampleInterval);
  const absl::Time end = std::max(last.time, now - 2 * usual);
  auto first = samples_.end() - 1;
  // It stops at a rollback too.
  while (first != samples_.begin() && first->time > end - kRateWindow &&
         first[-1].step < first->step) {
    --first;
  }
  if (first->time >= end) return 0;
  return static_cast<double>(last.step - first->step) / absl::ToDoubleSeconds(end - first->time);
}

Progress RecoveryTracker::Read(absl::Time now) const {
  const absl::Time until = std::min(now, ended_);
  Progress progress = {.now = now,
                       .steps_per_second = until == now ? RateAt(now) : 0,
                       .elapsed = until - began_.value_or(until),
                       .lost = lost_ + HaltedFor(until),
                       .totals = totals_,
                       .timeline = {timeline_.begin(), timeline_.end()},
                       .recoveries = {recoveries_.begin(), recoveries_.end()},
                       .samples = {samples_.begin(), samples_.end()}};
  std::vector<Recovery>& recoveries = progress.recoveries;
  for (const auto& [replica, open] : absent_) {
    if (!open.left) recoveries.push_back(open);
  }
  std::ranges::sort(recoveries, {},
                    [](const Recovery& one) { return std::pair(one.began, one.replica); });
  if (recoveries.size() > kMostRecoveries) {
    recoveries.erase(recoveries.begin(), recoveries.end() - kMostRecoveries);
  }
  return progress;
}

}  // namespace muster::status
