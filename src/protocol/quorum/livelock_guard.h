#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "protocol/quorum/events.h"
#include "protocol/quorum/messages.h"

namespace muster {

inline constexpr const char* kDifferenceAdvice =
    "The state must change only after a commit, and in the same way on every replica: reduce what "
    "it depends on, including what a forward pass changes, such as running statistics";

// Notices a job that keeps forming quorums without getting anywhere (rule 8).
class LivelockGuard {
 public:
  static constexpr int kMaxVetoes = 5;
  static constexpr int kMaxRollbacks = 5;
  static constexpr int kMaxDifferences = 5;
  // Differences that are further apart are accidents, and not the program's doing.
  static constexpr std::int64_t kStepsToForgetDifference = 10'000;
  static constexpr int kLinkFailuresToQuarantine = 3;
  static constexpr int kMaxQuarantines = 8;  // In a row, with no step committed.
  static constexpr absl::Duration kFirstQuarantine = absl::Seconds(5);
  static constexpr absl::Duration kLongestQuarantine = absl::Minutes(10);

  // A member's account of how the last quorum ended.
  void NoteFault(ReplicaId reporter, const Fault& fault);
  // The last quorum ended for a reason that is no link's fault.
  void NoteOtherCause() { other_cause_ = true; }

  // Closes the account of the last quorum, whose newest version is `base`; a second call finds
  // nothing. `whole` says that all its members have joined again, so that no death explains it.
  // Aborted: the job must fail.
  absl::StatusOr<std::optional<event::Quarantined>> Judge(
      absl::Time now, const Version& base, bool whole, const std::vector<ReplicaId>& lacking_base);

  // Aborted: the job keeps losing its state without getting further than before.
  absl::Status NoteRollback(std::int64_t from_step, std::int64_t to_step);

  // FailedPrecondition: the states keep coming to differ.
  absl::Status NoteDifference(std::int64_t step, const std::string& where);

  bool IsQuarantined(absl::Time now, ReplicaId replica) const;

 private:
  using Link = std::pair<ReplicaId, ReplicaId>;  // Lower rank first.
  struct FaultReport {
    int weight = 0;
    std::string reason;
  };
  struct LinkRecord {
    int failures = 0;
    absl::Time last_failure;
  };

  std::optional<event::Quarantined> NoteLinkFailure(absl::Time now, const Link& link,
                                                    const std::vector<ReplicaId>& lacking_base);
  int FailuresOf(ReplicaId replica) const;

  absl::btree_map<Link, FaultReport> reports_;
  std::optional<std::string> veto_;
  bool other_cause_ = false;

  std::optional<Version> stuck_at_;
  int vetoes_ = 0;
  int quarantines_ = 0;
  int rollbacks_ = 0;
  int differences_ = 0;
  std::int64_t last_difference_ = 0;
  std::int64_t furthest_step_ = -1;
  std::int64_t furthest_base_ = -1;
  absl::btree_map<Link, LinkRecord> links_;
  absl::btree_map<ReplicaId, absl::Time> quarantined_until_;
};

}  // namespace muster
