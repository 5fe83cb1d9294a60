#include "protocol/quorum/formation.h"

#include <algorithm>
#include <utility>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/strings/str_format.h>

#include "base/text.h"

namespace muster {
namespace {

using decision::Wait;
using Cause = Wait::Cause;
using decision::Ask;

struct Candidate {
  ReplicaId replica;
  const Join* join;
};

// A frozen replica's join is kept for when it wakes, but cannot be used.
const Join* UsableJoin(const ReplicaRecord* process) {
  return process != nullptr && process->join && process->responsive() ? &*process->join : nullptr;
}

std::vector<Candidate> Candidates(const ReplicaTable& replica_table) {
  std::vector<Candidate> candidates;
  for (const auto& [replica, process] : replica_table.processes()) {
    if (const Join* join = UsableJoin(&process)) candidates.push_back({replica, join});
  }
  return candidates;
}

template <typename Predicate>
std::vector<ReplicaId> RanksOf(const std::vector<Candidate>& candidates, const Predicate& wanted) {
  std::vector<ReplicaId> ranks;
  for (const Candidate& candidate : candidates) {
    if (wanted(candidate)) ranks.push_back(candidate.replica);
  }
  return ranks;
}

template <typename Predicate>
std::vector<ReplicaId> ExpectedRanks(const ReplicaTable& replica_table, const Predicate& wanted) {
  std::vector<ReplicaId> ranks;
  for (int i = 0; i < replica_table.expected(); ++i) {
    if (wanted(replica_table.Expected(i))) ranks.push_back(replica_table.Expected(i));
  }
  return ranks;
}

// No new process can get in.
bool IsClosed(const DecisionInput& job) { return job.options.shrink_only && job.last_quorum; }

// A node that was taken out may come back, so the job waits where it would otherwise fail.
bool MayRefill(const DecisionInput& job) {
  return job.replica_table.has_vacancy() && !IsClosed(job);
}

// Not to be waited for: its supervisor has given up on it, or it is lost and cannot be replaced.
bool IsRetired(const DecisionInput& job, ReplicaId replica) {
  if (job.replica_table.restart_intent(replica) == ReplicaTable::RestartIntent::kRetired)
    return true;
  if (!IsClosed(job)) return false;
  const ReplicaRecord* process = job.replica_table.Find(replica);
  if (process != nullptr && !process->monitored()) return true;
  if (process != nullptr && process->responsive()) return false;
  // The stored state lists only the last quorum, so one that sat out of it may have no record.
  const absl::Time last_sign = process != nullptr ? process->lease_renewed_at : job.started;
  return job.now - last_sign >= job.options.heartbeat_timeout + job.options.join_timeout;
}

std::vector<ReplicaId> Retired(const DecisionInput& job) {
  return ExpectedRanks(job.replica_table,
                       [&](ReplicaId replica) { return IsRetired(job, replica); });
}

// The expected replicas that have not joined, and still may.
std::vector<ReplicaId> MissingReplicas(const DecisionInput& job) {
  return ExpectedRanks(job.replica_table, [&](ReplicaId replica) {
    return UsableJoin(job.replica_table.Find(replica)) == nullptr && !IsRetired(job, replica);
  });
}

// The absentees that are known to be on their way.
std::vector<ReplicaId> Arriving(const DecisionInput& job) {
  std::vector<ReplicaId> ranks = MissingReplicas(job);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = job.replica_table.Find(replica);
    return (IsClosed(job) || job.replica_table.restart_intent(replica) !=
                                 ReplicaTable::RestartIntent::kRestarting) &&
           (process == nullptr || !process->responsive());
  });
  for (const auto& [replica, process] : job.replica_table.processes()) {
    if (!process.has_followed || process.has_served || process.join || !process.responsive())
      continue;
    const auto place = std::ranges::lower_bound(ranks, replica);
    if (place == ranks.end() || *place != replica) ranks.insert(place, replica);
  }
  return ranks;
}

decision::Fail TooFewRemain(const DecisionInput& job) {
  const std::vector<ReplicaId> retired = Retired(job);
  if (IsClosed(job)) {
    return {absl::AbortedError(absl::StrFormat(
        "the job failed: it has lost %s, which leaves fewer than --min-replicas (%d), and "
        "--shrink-only lets no new process in",
        HumanRanks(retired), job.options.min_replicas))};
  }
  return {absl::AbortedError(absl::StrFormat(
      "the job failed: %d of its replicas have exited for good, which leaves fewer than "
      "--min-replicas (%d)",
      retired.size(), job.options.min_replicas))};
}

// Nobody is left to join, and nobody went of their own accord.
bool HasDiedOut(const DecisionInput& job) {
  return IsClosed(job) && job.last_quorum_known &&
         job.last_quorum->left_at == absl::InfinitePast() &&
         std::ranges::all_of(job.last_quorum->members,
                             [](const auto& member) { return member.second.dead; }) &&
         MissingReplicas(job).empty();
}

// How the members of the last quorum stand.
struct MemberSummary {
  std::optional<Version> newest;       // Of the current versions that they have brought.
  std::vector<ReplicaId> unaccounted;  // May hold the state, and have not joined.
  std::vector<ReplicaId> stragglers;   // Those of the unaccounted that are responsive.
  bool straggler_is_busy = false;
  std::vector<Candidate> holders;  // Those that bring `newest`.
};

MemberSummary SummarizeMembers(const DecisionInput& job, const LastQuorum& last_quorum) {
  MemberSummary summary;
  for (const auto& [replica, member] : last_quorum.members) {
    if (member.dead) continue;
    const ReplicaRecord* process = job.replica_table.Find(replica, member.incarnation);
    if (const Join* join = UsableJoin(process)) {
      if (join->reloaded == last_quorum.header.id) continue;
      summary.holders.push_back({replica, join});
      KeepNewest(summary.newest, last_quorum.BroughtBy(*join));
      if (last_quorum.left_with && join->Brings(*last_quorum.left_with))
        KeepNewest(summary.newest, last_quorum.left_with);
      continue;
    }
    const absl::Time lease_renewed_at =
        process != nullptr ? process->lease_renewed_at : member.lease_renewed_at;
    if (job.now - lease_renewed_at >= job.options.rollback_after) continue;
    summary.unaccounted.push_back(replica);
    if (process == nullptr || !process->responsive()) continue;
    summary.stragglers.push_back(replica);
    summary.straggler_is_busy |= job.now - process->last_busy < job.options.heartbeat_timeout;
  }
  std::erase_if(summary.holders, [&](const Candidate& c) {
    return !summary.newest || !c.join->Brings(*summary.newest);
  });
  return summary;
}

// The join timeout is for one that is stuck. One that is at work has the step timeout.
std::optional<Decision> AwaitStragglers(const DecisionInput& job, const MemberSummary& summary) {
  if (summary.stragglers.empty() || (job.grace_over && !summary.straggler_is_busy))
    return std::nullopt;
  return Wait{Cause::kStragglers, summary.stragglers};
}

template <typename Predicate>
std::optional<Decision> AskThose(const std::vector<Candidate>& candidates, Request::Kind kind,
                                 const Version& version, const Predicate& wanted) {
  std::vector<ReplicaId> ranks =
      RanksOf(candidates, [&](const Candidate& c) { return wanted(*c.join); });
  if (ranks.empty()) return std::nullopt;
  return Ask{std::move(ranks), kind, version};
}

// Of the holders that have yet to apply the last update, or to hash the result.
std::optional<Decision> AskForReports(const DecisionInput& job, const MemberSummary& summary) {
  const bool awaits_stragglers = AwaitStragglers(job, summary).has_value();
  return AskThose(summary.holders, Request::Kind::kReport, *summary.newest, [&](const Join& join) {
    if (join.version != summary.newest) return true;
    // The request would end its vote on the next step, which a straggler may have committed.
    return join.can_hash && !(join.prepared && awaits_stragglers);
  });
}

// What the members' hashes say of the newest state.
struct Comparison {
  bool disputed = false;
  std::optional<std::uint64_t> sound;  // The hash of all, or else of a majority.
};

Comparison Compare(const LastQuorum& last_quorum, const Version& version) {
  Comparison result;
  absl::btree_map<std::uint64_t, int> counts;
  int reports = 0;
  for (const auto& [replica, member] : last_quorum.members) {
    if (!member.report || member.report->version != version || !member.report->hash) continue;
    result.disputed |= member.report->suspect;
    ++counts[*member.report->hash];
    ++reports;
  }
  result.disputed |= counts.size() > 1;
  for (const auto& [hash, count] : counts) {
    // One that is left alone with a difference has no majority either.
    if (!result.disputed || (count > 1 && 2 * count > reports)) result.sound = hash;
  }
  return result;
}

// Rule 7: nothing goes on from states that differ.
std::optional<Decision> ResolveDifference(const DecisionInput& job, const MemberSummary& summary,
                                          const Comparison& comparison) {
  if (!comparison.disputed) return std::nullopt;
  if (auto ask = AskForReports(job, summary)) return ask;
  std::vector<ReplicaId> unsound = RanksOf(summary.holders, [&](const Candidate& c) {
    return !comparison.sound || c.join->hash != comparison.sound;
  });
  if (unsound.empty()) return std::nullopt;
  if (auto wait = AwaitStragglers(job, summary)) return wait;
  return decision::DiscardStates{std::move(unsound), *summary.newest, /*tie=*/!comparison.sound};
}

// All but those in quarantine, unless the job could not go on without them.
std::vector<ReplicaId> Players(const DecisionInput& job, const std::vector<Candidate>& candidates,
                               const decision::Form& form) {
  const auto quarantined = [&](const Candidate& c) {
    return job.guard.IsQuarantined(job.now, c.replica);
  };
  const auto needed = [&](const Candidate& c) {
    const bool in_last_quorum =
        !job.last_quorum || form.rollback ||
        job.last_quorum->MemberOf(c.replica, *job.replica_table.Find(c.replica)) != nullptr;
    return in_last_quorum && c.join->Brings(form.base);
  };
  const bool spare_quarantined = std::ranges::none_of(
      candidates, [&](const Candidate& c) { return needed(c) && !quarantined(c); });
  return RanksOf(candidates, [&](const Candidate& c) {
    return !quarantined(c) || (spare_quarantined && needed(c));
  });
}

// Rule 9: nobody could heal from a member in an irreversible step, so the holders finish that
// first, however few they are.
std::optional<Decision> FormToFinishStep(const DecisionInput& job, const MemberSummary& summary) {
  if (!summary.newest) return std::nullopt;
  decision::Form form = {.base = *summary.newest};
  form.members = Players(job, summary.holders, form);
  const auto plays_on = [&](const Candidate& c) {
    return c.join->WentOnFrom(form.base) && std::ranges::binary_search(form.members, c.replica);
  };
  if (std::ranges::none_of(summary.holders, plays_on)) return std::nullopt;
  return form;
}

// A quorum that trains: everyone who can take part, if they are enough.
Decision FormToTrain(const DecisionInput& job, const std::vector<Candidate>& candidates,
                     decision::Form form) {
  form.members = Players(job, candidates, form);
  if (std::ssize(form.members) >= job.options.min_replicas) return form;

  if (std::ssize(candidates) >= job.options.min_replicas) {
    const auto sits_out = [&](const Candidate& c) {
      return !std::ranges::binary_search(form.members, c.replica);
    };
    return Wait{Cause::kQuarantined, RanksOf(candidates, sits_out)};
  }
  std::vector<ReplicaId> absent = MissingReplicas(job);
  // If the whole job is being stopped, the rest are about to leave too, and one will save the
  // state.
  const bool just_left =
      job.last_quorum && job.now - job.last_quorum->left_at < job.options.heartbeat_timeout;
  if (std::ssize(candidates) + std::ssize(absent) < job.options.min_replicas && !just_left &&
      !MayRefill(job) && !Retired(job).empty()) {
    return TooFewRemain(job);
  }
  return Wait{Cause::kTooFew, std::move(absent)};
}

// A checkpoint may have come since the replicas started.
std::optional<Decision> Reload(const DecisionInput& job, const std::vector<Candidate>& candidates,
                               std::vector<ReplicaId> absent) {
  auto ask = AskThose(candidates, Request::Kind::kReload, {}, [&](const Join& join) {
    return join.stored != Stored::kNoFolder && join.reloaded != job.last_quorum->header.id;
  });
  if (ask) return ask;
  std::erase_if(absent, [&](ReplicaId replica) {
    const ReplicaRecord* process = job.replica_table.Find(replica);
    return process == nullptr || !process->asked || !process->responsive();
  });
  if (absent.empty()) return std::nullopt;
  return Wait{Cause::kRestarts, std::move(absent)};
}

absl::Status NoStateError(const DecisionInput& job) {
  if (!job.last_quorum) {
    return absl::DataLossError("the job failed: no replica has a usable state to start from");
  }
  if (!job.last_quorum->difference_counted) {
    return absl::DataLossError(
        "the job failed: every holder of the state is gone, and no other replica has a whole one");
  }
  return absl::DataLossError(absl::StrFormat(
      "the job failed: the replicas' states differ in %s, and there is neither a majority nor a "
      "checkpoint to go back to. %s",
      job.last_quorum->difference, kDifferenceAdvice));
}

// The first quorum, and a rollback: no earlier quorum constrains the base.
Decision StartFromNewest(const DecisionInput& job, const std::vector<Candidate>& candidates) {
  const bool rollback = job.last_quorum.has_value();
  std::optional<Version> newest;
  std::optional<Version> fresh;
  for (const Candidate& candidate : candidates) {
    const std::optional<Version>& version = candidate.join->version;
    KeepNewest(version && version->quorum == QuorumId{} ? fresh : newest, version);
  }
  // A fresh state may have come from the program's own checkpoint.
  if (fresh && (!newest || fresh->step > newest->step)) newest = fresh;

  std::vector<ReplicaId> absent = MissingReplicas(job);
  if (!absent.empty() && !rollback) {
    return Wait{Cause::kFirstQuorum, std::move(absent), /*needs_all=*/true};
  }
  if (!absent.empty() && !job.grace_over) return Wait{Cause::kRestarts, std::move(absent), true};
  if (auto reload = rollback ? Reload(job, candidates, absent) : std::nullopt) return *reload;
  if (!newest && !absent.empty()) return Wait{Cause::kRestarts, std::move(absent)};
  if (!newest && MayRefill(job)) return Wait{Cause::kRestarts, Retired(job)};
  if (!newest) return decision::Fail{NoStateError(job)};
  return FormToTrain(job, candidates, {.base = *newest, .rollback = rollback});
}

// Whether a quorum that only passes `base` on would help anybody.
bool TransferHelps(const DecisionInput& job, const std::vector<Candidate>& candidates,
                   const Version& base) {
  return job.transfer_quorums < kMaxTransferQuorums &&
         std::ranges::any_of(
             candidates,
             [&](const Candidate& c) {
               const bool in_last_quorum =
                   job.last_quorum->MemberOf(c.replica, *job.replica_table.Find(c.replica)) !=
                   nullptr;
               // One that has the state but is no member cannot carry the job on until it is one.
               const bool served =
                   c.join->Brings(base) && (in_last_quorum || base.step >= job.total_steps);
               const bool wants =
                   base.step >= job.total_steps ? !c.join->quits() : !c.join->leaving;
               return wants && !served;
             });
}

Decision FormToTransfer(const DecisionInput& job, const std::vector<Candidate>& candidates,
                        const MemberSummary& summary) {
  if (auto wait = AwaitStragglers(job, summary)) return *wait;
  const auto takes_part = [&](const Candidate& c) {
    return !c.join->quits() || c.join->Brings(*summary.newest);
  };
  return decision::Form{
      .base = *summary.newest, .members = RanksOf(candidates, takes_part), .transfer_only = true};
}

// Those on their way that might not find the final checkpoint where they are.
std::vector<ReplicaId> ArrivingWithoutCheckpoint(const DecisionInput& job,
                                                 const MemberSummary& summary) {
  absl::btree_set<std::string> hosts;
  for (const Candidate& holder : summary.holders) {
    if (holder.join->stored != Stored::kNoFolder)
      hosts.insert(job.replica_table.Find(holder.replica)->host);
  }
  std::vector<ReplicaId> ranks = Arriving(job);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = job.replica_table.Find(replica);
    return process != nullptr &&
           (hosts.contains(process->host) || job.last_quorum->IsHolder(replica, *process));
  });
  return ranks;
}

// Rule 9: a member that has gone on from the job's last state has no way back to it.
std::optional<Decision> DropThosePastTheEnd(const DecisionInput& job,
                                            const MemberSummary& summary) {
  auto ask = AskThose(summary.holders, Request::Kind::kDiscard, {},
                      [&](const Join& join) { return join.WentOnFrom(*summary.newest); });
  // A straggler may have committed their step.
  return ask ? AwaitStragglers(job, summary).value_or(*ask) : ask;
}

// Rule 6: the job is finished once its last state is agreed and stored.
Decision Conclude(const DecisionInput& job, const std::vector<Candidate>& candidates,
                  MemberSummary summary, const Comparison& comparison) {
  if (auto ask = AskForReports(job, summary)) return *ask;
  if (auto drop = DropThosePastTheEnd(job, summary)) return *drop;
  const auto is_saving = [&](ReplicaId replica) {
    return job.replica_table.Find(replica)->asked == Request::Kind::kSave;
  };
  if (!std::ranges::all_of(summary.stragglers, is_saving)) {
    if (auto wait = AwaitStragglers(job, summary)) return *wait;
  }
  if (std::ranges::none_of(summary.holders, [](const Candidate& c) {
        return c.join->stored == Stored::kYes || c.join->stored == Stored::kNoFolder;
      })) {
    auto ask = AskThose(summary.holders, Request::Kind::kSave, *summary.newest,
                        [](const Join& join) { return join.stored == Stored::kNo; });
    if (ask) return *ask;
    if (auto wait = AwaitStragglers(job, summary)) return *wait;
    return decision::Fail{absl::DataLossError(
        absl::StrFormat("the job failed: its final state, of step %d, could not be saved: %s",
                        summary.newest->step, summary.holders.front().join->save_error))};
  }
  if (TransferHelps(job, candidates, *summary.newest))
    return FormToTransfer(job, candidates, summary);
  const bool stopping =
      std::ranges::all_of(summary.holders, [](const Candidate& c) { return c.join->quits(); });
  if (!job.grace_over && !stopping && job.transfer_quorums < kMaxTransferQuorums) {
    std::vector<ReplicaId> arriving = ArrivingWithoutCheckpoint(job, summary);
    if (!arriving.empty()) return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Finalize{*summary.newest, comparison.sound};
}

// What to do if a member has left its loop, and none is known to go on.
std::optional<Decision> JudgeBreak(const DecisionInput& job, const MemberSummary& summary) {
  std::optional<std::int64_t> first_step;
  for (const Candidate& c : summary.holders) {
    if (c.join->breaks()) KeepEarliest(first_step, job.replica_table.Find(c.replica)->first_step);
  }
  // One that has yet to hear of the last commit may well break after it. One that came later than
  // those that break has no say, as what its loop counts, such as epochs without progress or time,
  // began afresh.
  const auto goes_on = [&](const Candidate& c) {
    return !c.join->leaving && c.join->version == summary.newest &&
           job.replica_table.Find(c.replica)->first_step <= first_step;
  };
  if (!first_step || std::ranges::any_of(summary.holders, goes_on)) return std::nullopt;
  auto ask = AskThose(summary.holders, Request::Kind::kReport, *summary.newest,
                      [&](const Join& join) { return join.version != summary.newest; });
  if (ask) return ask;
  if (auto wait = AwaitStragglers(job, summary)) return wait;
  return decision::Stop{summary.newest->step};
}

Decision HandOver(const DecisionInput& job, const std::vector<Candidate>& candidates,
                  const MemberSummary& summary, ReplicaId last_holder) {
  if (TransferHelps(job, candidates, *summary.newest))
    return FormToTransfer(job, candidates, summary);
  const Join& join = *job.replica_table.Find(last_holder)->join;
  const bool unsaved = join.stored == Stored::kNo || join.version != summary.newest;
  if (unsaved && join.stored != Stored::kNoFolder && summary.newest->quorum != QuorumId{} &&
      join.Brings(*summary.newest)) {
    if (!summary.stragglers.empty() && job.waited < kTimeToCompare) {
      return Wait{Cause::kStragglers, summary.stragglers};
    }
    if (auto ask = AskForReports(job, summary)) return *ask;
    return Ask{{last_holder}, Request::Kind::kSave, *summary.newest};
  }
  std::vector<ReplicaId> arriving = Arriving(job);
  std::erase_if(arriving, [&](ReplicaId replica) {
    return std::ranges::binary_search(summary.stragglers, replica);
  });
  if (!arriving.empty() && !job.grace_over && join.departure != Departure::kError) {
    return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Release{{{last_holder, Released{.newest = summary.newest}}}};
}

// The holder of the state that is to stay while others leave. If all want to, it is the last of
// those that are ready to save it.
std::optional<ReplicaId> LastHolder(const DecisionInput& job) {
  std::optional<ReplicaId> last_holder;
  if (!job.last_quorum) return last_holder;
  bool ready = false;
  for (const auto& [replica, member] : job.last_quorum->members) {
    const ReplicaRecord& process = *job.replica_table.Find(replica);
    if (!job.last_quorum->IsHolder(replica, process)) continue;
    if (process.join ? !process.join->leaving : !process.terminating) return replica;
    const bool has_come = process.join || process.asked;
    if (has_come || !ready) last_holder = replica;
    ready |= has_come;
  }
  return last_holder;
}

// What to do about those that ask to leave, if any do.
std::optional<Decision> HandleLeavers(const DecisionInput& job,
                                      const std::vector<Candidate>& candidates,
                                      const MemberSummary& summary) {
  const std::optional<ReplicaId> last_holder = LastHolder(job);
  decision::Release release;
  bool last_holder_leaves = false;
  for (const auto& [replica, join] : candidates) {
    if (!join->leaving) continue;
    const bool holds =
        summary.newest && job.last_quorum->IsHolder(replica, *job.replica_table.Find(replica));
    if (holds && replica == last_holder) {
      last_holder_leaves = true;
    } else if (holds || !join->breaks() || summary.stragglers.empty() || job.grace_over) {
      // Otherwise the stragglers may break too, and this one is then owed their state.
      const bool others = last_holder && replica != last_holder;
      release.answers.emplace_back(replica, Released{others, !holds, summary.newest});
    }
  }
  if (!release.answers.empty()) return release;
  if (last_holder_leaves) return HandOver(job, candidates, summary, *last_holder);
  return std::nullopt;
}

}  // namespace

Decision Decide(const DecisionInput& job) {
  const std::vector<Candidate> candidates = Candidates(job.replica_table);
  if (candidates.empty()) return HasDiedOut(job) ? Decision(TooFewRemain(job)) : Wait{};
  if (job.last_quorum && !job.last_quorum_known) {
    return Wait{Cause::kReports, ExpectedRanks(job.replica_table, [&](ReplicaId r) {
                  return job.replica_table.Find(r) == nullptr;
                })};
  }

  const MemberSummary summary =
      job.last_quorum ? SummarizeMembers(job, *job.last_quorum) : MemberSummary{};
  // A state that was seen to differ counts only where it can still be compared, and one that is in
  // the middle of a step only where that can still be finished.
  std::vector<ReplicaId> doubtful = RanksOf(candidates, [&](const Candidate& c) {
    return (c.join->suspect || c.join->mid_step) &&
           !std::ranges::binary_search(summary.holders, c.replica, {}, &Candidate::replica);
  });
  if (!doubtful.empty()) return Ask{std::move(doubtful), Request::Kind::kDiscard};
  if (summary.newest) {
    const Comparison comparison = Compare(*job.last_quorum, *summary.newest);
    if (auto decision = ResolveDifference(job, summary, comparison)) return *std::move(decision);
    if (summary.newest->step >= job.total_steps)
      return Conclude(job, candidates, summary, comparison);
    if (auto decision = JudgeBreak(job, summary)) return *std::move(decision);
  }
  if (std::optional<Decision> decision = HandleLeavers(job, candidates, summary))
    return *std::move(decision);
  if (!summary.stragglers.empty() && (!summary.newest || AwaitStragglers(job, summary))) {
    return Wait{Cause::kStragglers, summary.stragglers, /*needs_all=*/!job.grace_over};
  }
  if (auto form = FormToFinishStep(job, summary)) return *std::move(form);
  if (summary.newest) return FormToTrain(job, candidates, {.base = *summary.newest});
  if (!summary.unaccounted.empty()) return Wait{Cause::kHolders, summary.unaccounted};
  return StartFromNewest(job, candidates);
}

std::string Describe(const decision::Wait& wait, const DecisionInput& job) {
  const std::string ranks = HumanRanks(wait.ranks);
  const int size = job.replica_table.ranks_per_replica();
  const std::string minimum =
      absl::StrFormat("--min-replicas (%d%s)", job.options.min_replicas,
                      size == 1 ? "" : absl::StrFormat(", of %d ranks each", size));
  switch (wait.cause) {
    case Cause::kNoJoin:
      break;
    case Cause::kFirstQuorum:
      return absl::StrFormat("waiting for %s to join the first quorum", ranks);
    case Cause::kReports:
      return absl::StrFormat(
          "waiting for %s to report, because the coordinator restarted with no record of this job, "
          "which may even have finished; --state-dir keeps that record",
          ranks);
    case Cause::kStragglers:
      return absl::StrFormat("waiting for %s to end a step and join", ranks);
    case Cause::kHolders:
      return absl::StrFormat(
          "waiting for %s of the last quorum, since no other replica has the newest state and no "
          "exit is confirmed; --rollback-after gives up on such members",
          ranks);
    case Cause::kRestarts:
      return absl::StrFormat("waiting for %s to start and join", ranks);
    case Cause::kTooFew:
      return absl::StrFormat("waiting for %s, to reach %s",
                             wait.ranks.empty() ? "more replicas" : ranks, minimum);
    case Cause::kQuarantined:
      return absl::StrFormat(
          "waiting for %s to come out of quarantine for a failing link, to reach %s", ranks,
          minimum);
  }
  return "";
}

}  // namespace muster
