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

// Times come from several threads, so two that are close may be out of order.
std::string Between(absl::Time from, absl::Time to) {
  return HumanDuration(std::max(to - from, absl::ZeroDuration()));
}

std::string DescribeHeal(const event::Healed& heal) {
  const std::string skipped =
      heal.skipped_bytes == 0
          ? ""
          : absl::StrCat(" (", HumanBytes(heal.skipped_bytes), " matched already)");
  return absl::StrFormat("healed %s%s from %s in %s", HumanBytes(heal.bytes), skipped,
                         HumanRanks(heal.sources), HumanDuration(heal.duration));
}

}  // namespace

void RecoveryLog::OnFailure(ReplicaId rank, Failure failure) {
  Close(rank, "failed again before it recovered");
  Timeline& timeline = ranks_[Raw(rank) - first_rank_];
  // A dying process closes its sockets before its parent hears of it.
  if (!failure.detected && timeline.quorum_broke &&
      failure.began - *timeline.quorum_broke < absl::Seconds(1)) {
    failure.began = std::min(failure.began, *timeline.quorum_broke);
  }
  if (!failure.orderly) ++failures_;
  timeline.failure = std::move(failure);
  // Once the survivors have a new quorum, the job's step may be past that of the failure.
  const JobStatus job = env_.Status();
  if (timeline.quorum == QuorumId{} || job.quorum <= timeline.quorum) {
    timeline.reported_step = job.step;
  }
}

void RecoveryLog::OnStart(ReplicaId rank) {
  Timeline& timeline = ranks_[Raw(rank) - first_rank_];
  if (!timeline.failure) return;
  if (any_connected_) {
    timeline.restarted = env_.Now();
  } else {
    // Nothing more may ever be heard of this program.
    Close(rank, absl::StrCat("was restarted in ", Between(timeline.failure->began, env_.Now())));
  }
}

void RecoveryLog::OnEvent(absl::Time time, const Event& event) {
  std::visit([&](const auto& which) { On(time, which); }, event);
}

void RecoveryLog::Close(ReplicaId rank, absl::string_view outcome) {
  Timeline& timeline = ranks_[Raw(rank) - first_rank_];
  if (!timeline.failure) return;
  LogLine(rank, *timeline.failure, outcome);
  timeline = {};
}

absl::Time RecoveryLog::Tick() {
  const absl::Time now = env_.Now();
  absl::Time wake_at = absl::InfiniteFuture();
  for (int rank = 0; std::cmp_less(rank, ranks_.size()); ++rank) {
    Timeline& timeline = ranks_[rank];
    if (!timeline.failure || timeline.announced) continue;
    const Failure& failure = *timeline.failure;
    const absl::Time due = failure.detected.value_or(failure.began) + kSlowRecovery;
    if (now < due) {
      wake_at = std::min(wake_at, due);
      continue;
    }
    timeline.announced = true;
    LogLine(ReplicaId{first_rank_ + rank}, failure,
            "is still recovering after " + Between(failure.began, now));
  }
  return wake_at;
}

RecoveryLog::Timeline* RecoveryLog::Find(ReplicaId rank) {
  const int local = Raw(rank) - first_rank_;
  return local >= 0 && local < std::ssize(ranks_) ? &ranks_[local] : nullptr;
}

void RecoveryLog::On(absl::Time time, const event::Connected& event) {
  any_connected_ = true;
  Timeline* timeline = Find(event.replica);
  if (timeline != nullptr && timeline->restarted) timeline->connected = time;
}

void RecoveryLog::On(absl::Time time, const event::QuorumBroken& event) {
  for (Timeline& timeline : ranks_) {
    if (timeline.quorum == event.quorum && !timeline.quorum_broke) timeline.quorum_broke = time;
  }
}

void RecoveryLog::On(absl::Time time, const event::QuorumFormed& event) {
  fresh_ = event.fresh || event.step == 0;
  for (Timeline& timeline : ranks_) {
    if (timeline.quorum != QuorumId{} && !timeline.step) timeline.step = event.step;
  }
  for (const ReplicaId member : event.members) {
    Timeline* timeline = Find(member);
    if (timeline == nullptr) continue;
    if (!timeline->failure) {
      *timeline = {.quorum = event.quorum};
    } else if (timeline->connected && !timeline->healed) {
      timeline->joined = time;
    }
  }
}

void RecoveryLog::On(absl::Time time, const event::Healed& event) {
  Timeline* timeline = Find(event.replica);
  if (timeline != nullptr && (timeline->joined || !fresh_)) ++heals_;
  if (timeline == nullptr || !timeline->joined) return;
  timeline->healed = time;
  timeline->heal = event;
  std::ranges::sort(timeline->heal.sources);
}

void RecoveryLog::On(absl::Time time, const event::Committed& event) {
  if (event.quorum > committed_quorum_) {
    committed_quorum_ = event.quorum;
    for (Timeline& timeline : ranks_) {
      // With no survivors, the first commit is that of a restarted worker that had none to heal
      // from.
      const bool alone = timeline.joined && !timeline.healed && &timeline == Find(event.replica);
      if (timeline.step && !timeline.survivors_resumed && !alone) timeline.survivors_resumed = time;
    }
  }
  Timeline* timeline = Find(event.replica);
  if (timeline == nullptr || !timeline->failure || !timeline->connected) return;
  timeline->committed = time;
  Close(event.replica, (timeline->failure->orderly ? "was back in " : "recovered in ") +
                           Between(timeline->failure->began, time));
  timeline->quorum = event.quorum;
}

std::string RecoveryLog::Phases(const Timeline& timeline, const Failure& failure) {
  std::vector<std::string> phases;
  absl::Time last = failure.detected.value_or(failure.began);
  const auto add = [&](absl::string_view name, const std::optional<absl::Time>& end) {
    if (end) phases.push_back(absl::StrCat(name, " ", Between(std::exchange(last, *end), *end)));
  };
  add("restart", timeline.restarted);
  add("start-up", timeline.connected);
  add("quorum", timeline.joined);
  if (timeline.healed) {
    phases.push_back(DescribeHeal(timeline.heal));
    last = *timeline.healed;
  }
  add("first commit", timeline.committed);
  return absl::StrJoin(phases, ", ");
}

void RecoveryLog::LogLine(ReplicaId rank, const Failure& failure, absl::string_view outcome) const {
  const Timeline& timeline = ranks_[Raw(rank) - first_rank_];
  std::string line = absl::StrCat("rank ", Raw(rank) + failure.shard, " ", failure.what);
  // Without survivors, the next quorum's step is that of a rollback, and only a bound is known.
  if (timeline.step && *timeline.step >= timeline.reported_step) {
    absl::StrAppend(&line, " at step ", *timeline.step);
  } else if (timeline.reported_step > 0) {
    absl::StrAppend(&line, " at step ", timeline.reported_step, " or later");
  }
  std::vector<std::string> parts;
  if (failure.detected && *failure.detected > failure.began) {
    parts.push_back("detected after " + Between(failure.began, *failure.detected));
  }
  if (timeline.survivors_resumed) {
    parts.push_back("survivors resumed after " +
                    Between(failure.began, *timeline.survivors_resumed));
  }
  if (timeline.restarted) parts.push_back(Phases(timeline, failure));
  absl::StrAppend(&line, " and ", outcome, parts.empty() ? "" : ": ", absl::StrJoin(parts, "; "));
  env_.Log(failure.orderly ? LogInfo : LogWarning, std::move(line));
}

}  // namespace muster::launch
