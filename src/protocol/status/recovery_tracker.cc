#include "protocol/status/recovery_tracker.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "base/variants.h"

namespace muster::monitor {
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

std::optional<Recovery> Chronicle::Note(absl::Time now, const Event& event) {
  // Each member has these, and they would crowd the rest out.
  const bool routine = IsOneOf<event::Committed>(event) ||
                       (IsOneOf<event::Connected, event::Healed>(event) && !began_);
  if (!routine)
    Keep(timeline_, {now, NameOf(event), Describe(event), IsTrouble(event)}, kMostEntries);
  std::visit([&](const auto& which) { On(now, which); }, event);

  const auto* commit = std::get_if<event::Committed>(&event);
  const auto absence = commit != nullptr ? absent_.find(commit->replica) : absent_.end();
  if (absence == absent_.end() || !absence->second.recovery.phases[Recovery::kQuorum]) {
    return std::nullopt;
  }
  Recovery recovery = std::move(absence->second.recovery);
  recovery.phases[Recovery::kFirstCommit] = now - absence->second.phase_began;
  absent_.erase(absence);
  ++totals_.recoveries;
  for (std::size_t i = 0; i < recovery.phases.size(); ++i) {
    totals_.phases[i] += recovery.phases[i].value_or(absl::ZeroDuration());
  }
  Keep(recoveries_, recovery, kMostRecoveries);
  return recovery;
}

void Chronicle::NoteStep(absl::Time now, std::int64_t step) {
  if (!began_ || (!samples_.empty() && samples_.back().step == step)) return;
  // The last one is always the newest, and stays once it is far enough from the one before.
  if (samples_.size() > 1 &&
      samples_.back().time - samples_.rbegin()[1].time < kSampleInterval / 2) {
    samples_.pop_back();
  }
  Keep(samples_, {now, step}, kMostSamples);
}

void Chronicle::Unseat(absl::Time now, ReplicaId replica, const std::string& cause,
                       absl::Duration unnoticed) {
  if (seated_.erase(replica) == 0) return;
  // One that had not got as far as a commit is still on its way back from the last failure.
  if (absent_.contains(replica)) return;
  ++totals_.failures;
  const absl::Time noticed = break_ && unnoticed == absl::ZeroDuration() ? break_->time : now;
  absent_[replica] = {
      {.replica = replica, .cause = cause, .began = noticed - unnoticed, .phases = {unnoticed}},
      noticed};
}

void Chronicle::Halt(absl::Time since) {
  if (!began_) return;
  if (!halted_) {
    const double rate = RateAt(samples_.empty() ? since : samples_.back().time);
    step_time_ = rate > 0 ? absl::Seconds(1 / rate) : absl::ZeroDuration();
  }
  halted_ = std::max(*began_, std::min(halted_.value_or(since), since));
}

// The step that ends a halt is work like any other.
absl::Duration Chronicle::HaltedFor(absl::Time now) const {
  return halted_ ? std::max(now - *halted_ - step_time_, absl::ZeroDuration())
                 : absl::ZeroDuration();
}

void Chronicle::On(absl::Time now, const event::Connected& event) {
  Unseat(now, event.replica, break_ ? break_->text : "it was restarted", {});
  const auto absence = absent_.find(event.replica);
  if (absence == absent_.end()) return;
  Recovery& recovery = absence->second.recovery;
  const absl::Duration detection = *recovery.phases[Recovery::kDetection];
  recovery.phases = {detection, now - recovery.began - detection};
  absence->second.phase_began = now;
}

void Chronicle::On(absl::Time now, const event::Evicted& event) {
  if (!seated_.contains(event.replica)) return;
  Unseat(now, event.replica, "it " + event.reason, event.unnoticed_for);
  Halt(now - event.unnoticed_for);
}

void Chronicle::On(absl::Time now, const event::QuorumBroken& event) {
  break_ = {.time = now, .text = event.reason};
  Halt(now);
}

void Chronicle::On(absl::Time now, const event::QuorumFormed& event) {
  ++totals_.quorums;
  ended_ = absl::InfiniteFuture();
  Halt(now);
  std::vector<ReplicaId> missing;
  std::ranges::set_difference(seated_, event.members, std::back_inserter(missing));
  for (const ReplicaId replica : missing) {
    Unseat(now, replica, break_ ? break_->text : "it did not join the next quorum", {});
  }
  break_.reset();
  seated_ = {event.members.begin(), event.members.end()};
  for (auto& [replica, absence] : absent_) {
    if (!seated_.contains(replica) || absence.recovery.phases[Recovery::kQuorum]) continue;
    absence.recovery.phases[Recovery::kQuorum] = now - std::exchange(absence.phase_began, now);
  }
}

void Chronicle::On(absl::Time now, const event::Healed& event) {
  totals_.healed_bytes += event.bytes;
  const auto absence = absent_.find(event.replica);
  if (absence == absent_.end()) return;
  Recovery& recovery = absence->second.recovery;
  recovery.phases[Recovery::kTransfer] =
      recovery.phases[Recovery::kTransfer].value_or(absl::ZeroDuration()) +
      (now - std::exchange(absence->second.phase_began, now));
  recovery.bytes = event.bytes;
  recovery.sources = event.sources;
  std::ranges::sort(recovery.sources);
}

void Chronicle::On(absl::Time now, const event::Committed& event) {
  if (!began_) began_ = now;
  // After a restart, this is how the coordinator learns who is in the quorum.
  if (totals_.quorums == 0 && !absent_.contains(event.replica)) seated_.insert(event.replica);
  // A report may come after the quorum's end.
  if (break_ || std::exchange(committed_, event.quorum) == event.quorum) return;
  lost_ += HaltedFor(now);
  halted_.reset();
  for (auto& [replica, absence] : absent_) {
    Recovery& recovery = absence.recovery;
    if (!recovery.survivors_resumed) recovery.survivors_resumed = now - recovery.began;
  }
}

void Chronicle::On(absl::Time now, const event::RolledBack& event) {
  ++totals_.rollbacks;
  Halt(now);
  lost_ += step_time_ * (event.from_step - event.to_step);
}

void Chronicle::On(absl::Time /*now*/, const event::Left& event) { seated_.erase(event.replica); }

// Whoever connects from now on is passing through, or starting the next stage.
void Chronicle::On(absl::Time now, const event::Finished& /*event*/) {
  ended_ = now;
  seated_.clear();
}

void Chronicle::On(absl::Time now, const event::Failed& /*event*/) { ended_ = now; }

double Chronicle::RateAt(absl::Time now) const {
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

Progress Chronicle::Read(absl::Time now) const {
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
  for (const auto& [replica, absence] : absent_) recoveries.push_back(absence.recovery);
  std::ranges::sort(recoveries, {},
                    [](const Recovery& one) { return std::pair(one.began, one.replica); });
  if (recoveries.size() > kMostRecoveries) {
    recoveries.erase(recoveries.begin(), recoveries.end() - kMostRecoveries);
  }
  return progress;
}

}  // namespace muster::monitor
