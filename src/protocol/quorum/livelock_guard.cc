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
    FaultReport& report = reports_[std::minmax(reporter, *fault.peer)];
    report.weight += fault.kind == Fault::Kind::kLinkTimeout ? 3 : 1;
    if (report.reason.empty()) report.reason = fault.reason;
  }
}

absl::StatusOr<std::optional<event::Quarantined>> LivelockGuard::Judge(
    absl::Time now, const Version& base, bool whole, const std::vector<ReplicaId>& lacking_base) {
  const auto reports = std::exchange(reports_, {});
  const auto veto = std::exchange(veto_, std::nullopt);
  const bool other_cause = std::exchange(other_cause_, false);
  if (std::exchange(stuck_at_, base) != base) vetoes_ = quarantines_ = 0;

  if (veto && ++vetoes_ >= kMaxVetoes) {
    return absl::AbortedError(
        absl::StrFormat("the job failed: step %d was vetoed %d times in a row, last by %s",
                        base.step, vetoes_, *veto));
  }
  if (veto || other_cause || !whole || reports.empty()) return std::nullopt;

  const auto& [link, report] = *std::max_element(
      reports.begin(), reports.end(),
      [](const auto& a, const auto& b) { return a.second.weight < b.second.weight; });
  const std::optional<event::Quarantined> quarantined = NoteLinkFailure(now, link, lacking_base);
  if (quarantined && ++quarantines_ > kMaxQuarantines) {
    return absl::AbortedError(absl::StrFormat(
        "the job failed: the link between ranks %d and %d keeps failing, and step %d cannot commit "
        "without it (%s)",
        Raw(link.first), Raw(link.second), base.step, report.reason));
  }
  return quarantined;
}

std::optional<event::Quarantined> LivelockGuard::NoteLinkFailure(
    absl::Time now, const Link& link, const std::vector<ReplicaId>& lacking_base) {
  absl::erase_if(links_, [now](const auto& entry) {
    return now - entry.second.last_failure > 3 * kLongestQuarantine;
  });
  LinkRecord& record = links_[link];
  record.last_failure = now;
  const int repeats = ++record.failures - kLinkFailuresToQuarantine;
  if (repeats < 0) return std::nullopt;

  // Quarantine the end that has less to offer; failing that, the one with the worse record.
  const auto blame = [&](ReplicaId replica) {
    return std::tuple(std::ranges::binary_search(lacking_base, replica), FailuresOf(replica),
                      replica);
  };
  const auto [spared, quarantined] =
      blame(link.first) < blame(link.second) ? link : Link(link.second, link.first);
  const absl::Duration duration =
      std::min(kFirstQuarantine * (1 << std::min(repeats, 16)), kLongestQuarantine);
  quarantined_until_[quarantined] = now + duration;
  return event::Quarantined{.replica = quarantined, .peer = spared, .duration = duration};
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

bool LivelockGuard::IsQuarantined(absl::Time now, ReplicaId replica) const {
  const auto found = quarantined_until_.find(replica);
  return found != quarantined_until_.end() && now < found->second;
}

}  // namespace muster
