#include "protocol/quorum/livelock_guard.h"

#include <algorithm>

#include <absl/strings/str_format.h>

namespace muster {

void LivelockGuard::NoteFault(ReplicaId reporter, const Fault& fault) {
  if (fault.kind == Fault::Kind::kVeto) {
    if (!veto_) veto_ = absl::StrFormat("rank %d: %s", Raw(reporter), fault.reason);
  } else if (fault.kind == Fault::Kind::kDiverged || fault.kind == Fault::Kind::kLocal) {
    NoteOtherCause();
  } else if (fault.kind != Fault::Kind::kInterrupted && fault.peer && fault.peer != reporter) {
    // A member that gives up closes all its links, so a closing says less than a timeout, and one
    // that both ends report says more than one that only one does.
    Accusation& accusation = accusations_[std::minmax(reporter, *fault.peer)];
    accusation.weight += fault.kind == Fault::Kind::kLinkTimeout ? 3 : 1;
    if (accusation.reason.empty()) accusation.reason = fault.reason;
  }
}

absl::StatusOr<std::optional<event::Benched>> LivelockGuard::Judge(
    absl::Time now, const Version& base, bool whole, const std::vector<ReplicaId>& lacking_base) {
  const auto accusations = std::exchange(accusations_, {});
  const auto veto = std::exchange(veto_, std::nullopt);
  const bool other_cause = std::exchange(other_cause_, false);
  if (std::exchange(stuck_at_, base) != base) vetoes_ = benchings_ = 0;

  if (veto && ++vetoes_ >= kMaxVetoes) {
    return absl::AbortedError(
        absl::StrFormat("the job failed: step %d was vetoed %d times in a row, last by %s",
                        base.step, vetoes_, *veto));
  }
  if (veto || other_cause || !whole || accusations.empty()) return std::nullopt;

  const auto& [link, accusation] = *std::max_element(
      accusations.begin(), accusations.end(),
      [](const auto& a, const auto& b) { return a.second.weight < b.second.weight; });
  const std::optional<event::Benched> benched = Strike(now, link, lacking_base);
  if (benched && ++benchings_ > kMaxBenchings) {
    return absl::AbortedError(absl::StrFormat(
        "the job failed: the link between ranks %d and %d keeps failing, and step %d cannot commit "
        "without it (%s)",
        Raw(link.first), Raw(link.second), base.step, accusation.reason));
  }
  return benched;
}

std::optional<event::Benched> LivelockGuard::Strike(absl::Time now, const Link& link,
                                                    const std::vector<ReplicaId>& lacking_base) {
  absl::erase_if(links_, [now](const auto& entry) {
    return now - entry.second.last_failure > 3 * kLongestBench;
  });
  LinkRecord& record = links_[link];
  record.last_failure = now;
  const int repeats = ++record.failures - kLinkFailuresToBench;
  if (repeats < 0) return std::nullopt;

  // Bench the end that has less to offer; failing that, the one with the worse record.
  const auto blame = [&](ReplicaId replica) {
    return std::tuple(std::ranges::binary_search(lacking_base, replica), FailuresOf(replica),
                      replica);
  };
  const auto [spared, benched] =
      blame(link.first) < blame(link.second) ? link : Link(link.second, link.first);
  const absl::Duration duration =
      std::min(kFirstBench * (1 << std::min(repeats, 16)), kLongestBench);
  benched_until_[benched] = now + duration;
  return event::Benched{.replica = benched, .peer = spared, .duration = duration};
}

int LivelockGuard::FailuresOf(ReplicaId replica) const {
  int failures = 0;
  for (const auto& [link, record] : links_) {
    if (link.first == replica || link.second == replica) failures += record.failures;
  }
  return failures;
}

absl::Status LivelockGuard::NoteRollback(std::int64_t from_step, std::int64_t to_step) {
  // A later checkpoint is progress too, even short of a step that was once reached and lost.
  if (from_step > furthest_step_ || to_step > furthest_base_) rollbacks_ = 0;
  furthest_base_ = std::max(furthest_base_, to_step);
  furthest_step_ = std::max(furthest_step_, from_step);
  if (++rollbacks_ <= kMaxRollbacks) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "the job failed: it lost every copy of its state %d times in a row without getting further",
      rollbacks_));
}

absl::Status LivelockGuard::NoteDifference(std::int64_t step, const std::string& where) {
  if (step - std::exchange(last_difference_, step) > kStepsToForgetDifference) differences_ = 0;
  if (++differences_ < kMaxDifferences) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the job failed: the replicas' states have come to differ %d times, last after %d steps, in "
      "%s. %s",
      differences_, step, where, kDifferenceAdvice));
}

bool LivelockGuard::IsBenched(absl::Time now, ReplicaId replica) const {
  const auto found = benched_until_.find(replica);
  return found != benched_until_.end() && now < found->second;
}

}  // namespace muster
