#include "launch/policy/recovery_log.h"

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"

namespace muster::launch {
namespace {

// A recovery that takes longer than this is announced while it goes on.
constexpr absl::Duration kSlowRecovery = absl::Seconds(3);

// Times come from several threads, so two that are close may be out of order.
std::string Took(absl::Duration time) {
  return HumanDuration(std::max(time, absl::ZeroDuration()));
}

std::string Phases(const status::Timeline& timeline, absl::Duration restart) {
  const auto& [detection, connected, joined, healed, committed] = timeline.phases;
  std::string text = "restart " + Took(restart);
  if (!connected) return text;
  text += ", start-up " + Took(*connected - restart);
  if (joined) text += ", quorum " + Took(*joined);
  if (healed) {
    const std::uint64_t skipped = timeline.heal.skipped_bytes;
    absl::StrAppendFormat(&text, ", healed %s%s from %s in %s", HumanBytes(timeline.bytes),
                          skipped == 0 ? "" : " (" + HumanBytes(skipped) + " matched already)",
                          HumanRanks(timeline.sources), Took(timeline.heal.duration));
  }
  return committed ? text + ", first commit " + Took(*committed) : text;
}

}  // namespace

void RecoveryLog::OnFailure(ReplicaId rank, Failure failure) {
  Close(rank, "failed again before it recovered");
  if (!failure.orderly) ++failures_;
  tracker_.NoteFailure(rank, failure.began, failure.detected);
  // Once the survivors have a new quorum, the job's step may be past that of the failure.
  const JobStatus job = env_.Status();
  const QuorumId last = tracker_.TimelineOf(rank).last_quorum;
  open_[rank] = {std::move(failure), last == QuorumId{} || job.quorum <= last ? job.step : 0};
}

void RecoveryLog::OnStart(ReplicaId rank, bool connected) {
  if (!open_.contains(rank)) return;
  const status::Timeline& timeline = tracker_.TimelineOf(rank);
  const absl::Duration since = env_.Now() - timeline.began;
  if (!connected) return Close(rank, "was restarted in " + Took(since));
  open_[rank].restarted_after = since - *timeline.phases[Recovery::kDetection];
}

void RecoveryLog::OnEvent(absl::Time time, const Event& event) {
  if (const auto* formed = std::get_if<event::QuorumFormed>(&event)) {
    fresh_ = formed->fresh || formed->step == 0;
  }
  if (std::holds_alternative<event::RolledBack>(event)) {
    for (auto& [rank, open] : open_) open.rolled_back |= !tracker_.TimelineOf(rank).step;
  }
  const auto* heal = std::get_if<event::Healed>(&event);
  if (heal != nullptr && (!fresh_ || open_.contains(heal->replica))) ++heals_;
  const std::optional<status::Timeline> done = tracker_.Note(time, event);
  if (!done || !open_.contains(done->replica)) return;
  const bool orderly = open_[done->replica].failure.orderly;
  LogLine(*done, (orderly ? "was back in " : "recovered in ") + Took(time - done->began));
  open_.erase(done->replica);
}

void RecoveryLog::Close(ReplicaId rank, absl::string_view outcome) {
  if (!open_.contains(rank)) return;
  LogLine(tracker_.TimelineOf(rank), outcome);
  tracker_.Forget(rank);
  open_.erase(rank);
}

absl::Time RecoveryLog::Tick() {
  const absl::Time now = env_.Now();
  absl::Time wake_at = absl::InfiniteFuture();
  for (auto& [rank, open] : open_) {
    const status::Timeline& timeline = tracker_.TimelineOf(rank);
    const absl::Time due = open.failure.detected.value_or(timeline.began) + kSlowRecovery;
    if (now < due) {
      wake_at = std::min(wake_at, due);
    } else if (!std::exchange(open.announced, true)) {
      LogLine(timeline, "is still recovering after " + Took(now - timeline.began));
    }
  }
  return wake_at;
}

void RecoveryLog::LogLine(const status::Timeline& timeline, absl::string_view outcome) const {
  const auto& [failure, reported_step, rolled_back, announced, restarted_after] =
      open_.at(timeline.replica);
  std::string line =
      absl::StrCat("rank ", Raw(timeline.replica) + failure.shard, " ", failure.what);
  // After a rollback only a bound is known. Survivors may redo a step that the dead one reported.
  if (timeline.step && (!rolled_back || *timeline.step >= reported_step)) {
    absl::StrAppend(&line, " at step ", *timeline.step);
  } else if (reported_step > 0) {
    absl::StrAppend(&line, " at step ", reported_step, " or later");
  }
  std::vector<std::string> parts;
  if (failure.detected > failure.began)
    parts.push_back("detected after " + Took(*failure.detected - failure.began));
  if (timeline.survivors_resumed) {
    parts.push_back("survivors resumed after " + Took(*timeline.survivors_resumed));
  }
  if (restarted_after) parts.push_back(Phases(timeline, *restarted_after));
  absl::StrAppend(&line, " and ", outcome, parts.empty() ? "" : ": ", absl::StrJoin(parts, "; "));
  env_.Log(failure.orderly ? LogInfo : LogWarning, std::move(line));
}

}  // namespace muster::launch
