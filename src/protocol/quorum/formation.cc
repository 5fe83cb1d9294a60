#include "protocol/quorum/formation.h"

#include <algorithm>
#include <functional>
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
bool IsClosed(const DecisionInput& s) { return s.options.shrink_only && s.last_quorum; }

// A node that was taken out may come back, so the job waits where it would otherwise fail.
bool MayRefill(const DecisionInput& s) { return s.replica_table.has_vacancy() && !IsClosed(s); }

// Not to be waited for: its supervisor has given up on it, or it is lost and cannot be replaced.
bool IsRetired(const DecisionInput& s, ReplicaId replica) {
  if (s.replica_table.restart_intent(replica) == ReplicaTable::RestartIntent::kRetired) return true;
  if (!IsClosed(s)) return false;
  const ReplicaRecord* process = s.replica_table.Find(replica);
  if (process != nullptr && !process->monitored()) return true;
  if (process != nullptr && process->responsive()) return false;
  // The stored state lists only the last quorum, so one that sat out of it may have no record.
  const absl::Time last_sign = process != nullptr ? process->lease_renewed_at : s.started;
  return s.now - last_sign >= s.options.heartbeat_timeout + s.options.join_timeout;
}

std::vector<ReplicaId> Retired(const DecisionInput& s) {
  return ExpectedRanks(s.replica_table, [&](ReplicaId replica) { return IsRetired(s, replica); });
}

// The expected replicas that have not joined, and still may.
std::vector<ReplicaId> MissingReplicas(const DecisionInput& s) {
  return ExpectedRanks(s.replica_table, [&](ReplicaId replica) {
    return UsableJoin(s.replica_table.Find(replica)) == nullptr && !IsRetired(s, replica);
  });
}

// The absentees that are known to be on their way.
std::vector<ReplicaId> Arriving(const DecisionInput& s) {
  std::vector<ReplicaId> ranks = MissingReplicas(s);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.replica_table.Find(replica);
    return (IsClosed(s) ||
            s.replica_table.restart_intent(replica) != ReplicaTable::RestartIntent::kRestarting) &&
           (process == nullptr || !process->responsive());
  });
  return ranks;
}

decision::Fail TooFewRemain(const DecisionInput& s) {
  const std::vector<ReplicaId> retired = Retired(s);
  if (IsClosed(s)) {
    return {absl::AbortedError(absl::StrFormat(
        "the job failed: it has lost %s, which leaves fewer than --min-replicas (%d), and "
        "--shrink-only lets no new process in",
        HumanRanks(retired), s.options.min_replicas))};
  }
  return {absl::AbortedError(absl::StrFormat(
      "the job failed: %d of its replicas have exited for good, which leaves fewer than "
      "--min-replicas (%d)",
      retired.size(), s.options.min_replicas))};
}

// Nobody is left to join, and nobody went of their own accord.
bool HasDiedOut(const DecisionInput& s) {
  return IsClosed(s) && s.last_quorum_known && s.last_quorum->left_at == absl::InfinitePast() &&
         std::ranges::all_of(s.last_quorum->members,
                             [](const auto& member) { return member.second.dead; }) &&
         MissingReplicas(s).empty();
}

// How the members of the last quorum stand.
struct MemberSummary {
  std::optional<Version> newest;       // Of the current versions that they have brought.
  std::vector<ReplicaId> unaccounted;  // May hold the state, and have not joined.
  std::vector<ReplicaId> stragglers;   // Those of the unaccounted that are responsive.
  bool straggler_is_busy = false;
  std::vector<Candidate> holders;  // Those that bring `newest`.
};

MemberSummary SummarizeMembers(const DecisionInput& s, const LastQuorum& last_quorum) {
  MemberSummary summary;
  for (const auto& [replica, member] : last_quorum.members) {
    if (member.dead) continue;
    const ReplicaRecord* process = s.replica_table.Find(replica, member.incarnation);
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
    if (s.now - lease_renewed_at >= s.options.rollback_after) continue;
    summary.unaccounted.push_back(replica);
    if (process == nullptr || !process->responsive()) continue;
    summary.stragglers.push_back(replica);
    summary.straggler_is_busy |= s.now - process->last_busy < s.options.heartbeat_timeout;
  }
  std::erase_if(summary.holders, [&](const Candidate& c) {
    return !summary.newest || !c.join->Brings(*summary.newest);
  });
  return summary;
}

// The join timeout is for one that is stuck. One that is at work has the step timeout.
std::optional<Decision> AwaitStragglers(const DecisionInput& s, const MemberSummary& summary) {
  if (summary.stragglers.empty() || (s.grace_over && !summary.straggler_is_busy))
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
std::optional<Decision> AskForReports(const DecisionInput& s, const MemberSummary& summary) {
  const bool awaits_stragglers = AwaitStragglers(s, summary).has_value();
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
std::optional<Decision> ResolveDifference(const DecisionInput& s, const MemberSummary& summary,
                                          const Comparison& comparison) {
  if (!comparison.disputed) return std::nullopt;
  if (auto ask = AskForReports(s, summary)) return ask;
  std::vector<ReplicaId> unsound = RanksOf(summary.holders, [&](const Candidate& c) {
    return !comparison.sound || c.join->hash != comparison.sound;
  });
  if (unsound.empty()) return std::nullopt;
  if (auto wait = AwaitStragglers(s, summary)) return wait;
  return decision::DiscardStates{std::move(unsound), *summary.newest, /*tie=*/!comparison.sound};
}

// A quorum that trains: everyone who can take part, if they are enough.
Decision FormToTrain(const DecisionInput& s, const std::vector<Candidate>& candidates,
                     decision::Form form) {
  const auto quarantined = [&](const Candidate& c) {
    return s.guard.IsQuarantined(s.now, c.replica);
  };
  const auto needed = [&](const Candidate& c) {
    const bool in_last_quorum =
        !s.last_quorum || form.rollback ||
        s.last_quorum->MemberOf(c.replica, *s.replica_table.Find(c.replica)) != nullptr;
    return in_last_quorum && c.join->Brings(form.base);
  };
  const bool spare_quarantined = std::ranges::none_of(
      candidates, [&](const Candidate& c) { return needed(c) && !quarantined(c); });
  const auto plays = [&](const Candidate& c) {
    return !quarantined(c) || (spare_quarantined && needed(c));
  };
  form.members = RanksOf(candidates, plays);
  if (std::ssize(form.members) >= s.options.min_replicas) return form;

  if (std::ssize(candidates) >= s.options.min_replicas) {
    return Wait{Cause::kQuarantined, RanksOf(candidates, std::not_fn(plays))};
  }
  std::vector<ReplicaId> absent = MissingReplicas(s);
  // If the whole job is being stopped, the rest are about to leave too, and one will save the
  // state.
  const bool just_left =
      s.last_quorum && s.now - s.last_quorum->left_at < s.options.heartbeat_timeout;
  if (std::ssize(candidates) + std::ssize(absent) < s.options.min_replicas && !just_left &&
      !MayRefill(s) && !Retired(s).empty()) {
    return TooFewRemain(s);
  }
  return Wait{Cause::kTooFew, std::move(absent)};
}

// A checkpoint may have come since the replicas started.
std::optional<Decision> Reload(const DecisionInput& s, const std::vector<Candidate>& candidates,
                               std::vector<ReplicaId> absent) {
  auto ask = AskThose(candidates, Request::Kind::kReload, {}, [&](const Join& join) {
    return join.stored != Stored::kNoFolder && join.reloaded != s.last_quorum->header.id;
  });
  if (ask) return ask;
  std::erase_if(absent, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.replica_table.Find(replica);
    return process == nullptr || !process->asked || !process->responsive();
  });
  if (absent.empty()) return std::nullopt;
  return Wait{Cause::kRestarts, std::move(absent)};
}

absl::Status NoStateError(const DecisionInput& s) {
  if (!s.last_quorum) {
    return absl::DataLossError("the job failed: no replica has a usable state to start from");
  }
  if (!s.last_quorum->difference_counted) {
    return absl::DataLossError(
        "the job failed: every holder of the state is gone, and no other replica has a whole one");
  }
  return absl::DataLossError(absl::StrFormat(
      "the job failed: the replicas' states differ in %s, and there is neither a majority nor a "
      "checkpoint to go back to. %s",
      s.last_quorum->difference, kDifferenceAdvice));
}

// The first quorum, and a rollback: no earlier quorum constrains the base.
Decision StartFromNewest(const DecisionInput& s, const std::vector<Candidate>& candidates) {
  const bool rollback = s.last_quorum.has_value();
  std::optional<Version> newest;
  std::optional<Version> fresh;
  for (const Candidate& candidate : candidates) {
    const std::optional<Version>& version = candidate.join->version;
    KeepNewest(version && version->quorum == QuorumId{} ? fresh : newest, version);
  }
  // A fresh state may have come from the program's own checkpoint.
  if (fresh && (!newest || fresh->step > newest->step)) newest = fresh;

  std::vector<ReplicaId> absent = MissingReplicas(s);
  if (!absent.empty() && !rollback) {
    return Wait{Cause::kFirstQuorum, std::move(absent), /*needs_all=*/true};
  }
  if (!absent.empty() && !s.grace_over) return Wait{Cause::kRestarts, std::move(absent), true};
  if (auto reload = rollback ? Reload(s, candidates, absent) : std::nullopt) return *reload;
  if (!newest && !absent.empty()) return Wait{Cause::kRestarts, std::move(absent)};
  if (!newest && MayRefill(s)) return Wait{Cause::kRestarts, Retired(s)};
  if (!newest) return decision::Fail{NoStateError(s)};
  return FormToTrain(s, candidates, {.base = *newest, .rollback = rollback});
}

// Whether a quorum that only passes `base` on would help anybody.
bool TransferHelps(const DecisionInput& s, const std::vector<Candidate>& candidates,
                   const Version& base) {
  return s.transfer_quorums < kMaxTransferQuorums &&
         std::ranges::any_of(
             candidates,
             [&](const Candidate& c) {
               const bool in_last_quorum =
                   s.last_quorum->MemberOf(c.replica, *s.replica_table.Find(c.replica)) != nullptr;
               // One that has the state but is no member cannot carry the job on until it is one.
               const bool served =
                   c.join->Brings(base) && (in_last_quorum || base.step >= s.total_steps);
               const bool wants = base.step >= s.total_steps ? !c.join->quits() : !c.join->leaving;
               return wants && !served;
             });
}

Decision FormToTransfer(const DecisionInput& s, const std::vector<Candidate>& candidates,
                        const MemberSummary& summary) {
  if (auto wait = AwaitStragglers(s, summary)) return *wait;
  const auto takes_part = [&](const Candidate& c) {
    return !c.join->quits() || c.join->Brings(*summary.newest);
  };
  return decision::Form{
      .base = *summary.newest, .members = RanksOf(candidates, takes_part), .transfer_only = true};
}

// Those on their way that might not find the final checkpoint where they are.
std::vector<ReplicaId> ArrivingWithoutCheckpoint(const DecisionInput& s,
                                                 const MemberSummary& summary) {
  absl::btree_set<std::string> hosts;
  for (const Candidate& holder : summary.holders) {
    if (holder.join->stored != Stored::kNoFolder)
      hosts.insert(s.replica_table.Find(holder.replica)->host);
  }
  std::vector<ReplicaId> ranks = Arriving(s);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.replica_table.Find(replica);
    return process != nullptr &&
           (hosts.contains(process->host) || s.last_quorum->IsHolder(replica, *process));
  });
  return ranks;
}

// Rule 6: the job is finished once its last state is agreed and stored.
Decision Conclude(const DecisionInput& s, const std::vector<Candidate>& candidates,
                  MemberSummary summary, const Comparison& comparison) {
  if (auto ask = AskForReports(s, summary)) return *ask;
  const auto is_saving = [&](ReplicaId replica) {
    return s.replica_table.Find(replica)->asked == Request::Kind::kSave;
  };
  if (!std::ranges::all_of(summary.stragglers, is_saving)) {
    if (auto wait = AwaitStragglers(s, summary)) return *wait;
  }
  if (std::ranges::none_of(summary.holders, [](const Candidate& c) {
        return c.join->stored == Stored::kYes || c.join->stored == Stored::kNoFolder;
      })) {
    auto ask = AskThose(summary.holders, Request::Kind::kSave, *summary.newest,
                        [](const Join& join) { return join.stored == Stored::kNo; });
    if (ask) return *ask;
    if (auto wait = AwaitStragglers(s, summary)) return *wait;
    return decision::Fail{absl::DataLossError(
        absl::StrFormat("the job failed: its final state, of step %d, could not be saved: %s",
                        summary.newest->step, summary.holders.front().join->save_error))};
  }
  if (TransferHelps(s, candidates, *summary.newest)) return FormToTransfer(s, candidates, summary);
  const bool stopping =
      std::ranges::all_of(summary.holders, [](const Candidate& c) { return c.join->quits(); });
  if (!s.grace_over && !stopping && s.transfer_quorums < kMaxTransferQuorums) {
    std::vector<ReplicaId> arriving = ArrivingWithoutCheckpoint(s, summary);
    if (!arriving.empty()) return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Finalize{*summary.newest, comparison.sound};
}

// What to do if a member has left its loop, and none is known to go on.
std::optional<Decision> JudgeBreak(const DecisionInput& s, const MemberSummary& summary) {
  std::optional<std::int64_t> first_step;
  for (const Candidate& c : summary.holders) {
    if (c.join->breaks()) KeepEarliest(first_step, s.replica_table.Find(c.replica)->first_step);
  }
  // One that has yet to hear of the last commit may well break after it. One that came later than
  // those that break has no say, as what its loop counts, such as epochs without progress or time,
  // began afresh.
  const auto goes_on = [&](const Candidate& c) {
    return !c.join->leaving && c.join->version == summary.newest &&
           s.replica_table.Find(c.replica)->first_step <= first_step;
  };
  if (!first_step || std::ranges::any_of(summary.holders, goes_on)) return std::nullopt;
  auto ask = AskThose(summary.holders, Request::Kind::kReport, *summary.newest,
                      [&](const Join& join) { return join.version != summary.newest; });
  if (ask) return ask;
  if (auto wait = AwaitStragglers(s, summary)) return wait;
  return decision::Stop{summary.newest->step};
}

Decision HandOver(const DecisionInput& s, const std::vector<Candidate>& candidates,
                  const MemberSummary& summary, ReplicaId last_holder) {
  if (TransferHelps(s, candidates, *summary.newest)) return FormToTransfer(s, candidates, summary);
  const Join& join = *s.replica_table.Find(last_holder)->join;
  const bool unsaved = join.stored == Stored::kNo || join.version != summary.newest;
  if (unsaved && join.stored != Stored::kNoFolder && summary.newest->quorum != QuorumId{} &&
      join.Brings(*summary.newest)) {
    if (!summary.stragglers.empty() && s.waited < kTimeToCompare) {
      return Wait{Cause::kStragglers, summary.stragglers};
    }
    if (auto ask = AskForReports(s, summary)) return *ask;
    return Ask{{last_holder}, Request::Kind::kSave, *summary.newest};
  }
  std::vector<ReplicaId> arriving = Arriving(s);
  std::erase_if(arriving, [&](ReplicaId replica) {
    return std::ranges::binary_search(summary.stragglers, replica);
  });
  if (!arriving.empty() && !s.grace_over && join.departure != Departure::kError) {
    return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Release{{{last_holder, Released{.newest = summary.newest}}}};
}

// The holder of the state that is to stay while others leave. If all want to, it is the last of
// those that are ready to save it.
std::optional<ReplicaId> LastHolder(const DecisionInput& s) {
  std::optional<ReplicaId> last_holder;
  if (!s.last_quorum) return last_holder;
  bool ready = false;
  for (const auto& [replica, member] : s.last_quorum->members) {
    const ReplicaRecord& process = *s.replica_table.Find(replica);
    if (!s.last_quorum->IsHolder(replica, process)) continue;
    if (process.join ? !process.join->leaving : !process.terminating) return replica;
    const bool has_come = process.join || process.asked;
    if (has_come || !ready) last_holder = replica;
    ready |= has_come;
  }
  return last_holder;
}

// What to do about those that ask to leave, if any do.
std::optional<Decision> HandleLeavers(const DecisionInput& s,
                                      const std::vector<Candidate>& candidates,
                                      const MemberSummary& summary) {
  const std::optional<ReplicaId> last_holder = LastHolder(s);
  decision::Release release;
  bool last_holder_leaves = false;
  for (const auto& [replica, join] : candidates) {
    if (!join->leaving) continue;
    const bool holds =
        summary.newest && s.last_quorum->IsHolder(replica, *s.replica_table.Find(replica));
    if (holds && replica == last_holder) {
      last_holder_leaves = true;
    } else if (holds || !join->breaks() || summary.stragglers.empty() || s.grace_over) {
      // Otherwise the stragglers may break too, and this one is then owed their state.
      const bool others = last_holder && replica != last_holder;
      release.answers.emplace_back(replica, Released{others, !holds, summary.newest});
    }
  }
  if (!release.answers.empty()) return release;
  if (last_holder_leaves) return HandOver(s, candidates, summary, *last_holder);
  return std::nullopt;
}

}  // namespace

Decision Decide(const DecisionInput& s) {
  const std::vector<Candidate> candidates = Candidates(s.replica_table);
  if (candidates.empty()) return HasDiedOut(s) ? Decision(TooFewRemain(s)) : Wait{};
  if (s.last_quorum && !s.last_quorum_known) {
    return Wait{Cause::kReports, ExpectedRanks(s.replica_table, [&](ReplicaId r) {
                  return s.replica_table.Find(r) == nullptr;
                })};
  }

  const MemberSummary summary =
      s.last_quorum ? SummarizeMembers(s, *s.last_quorum) : MemberSummary{};
  // A state that was seen to differ counts only where it can still be compared.
  std::vector<ReplicaId> doubtful = RanksOf(candidates, [&](const Candidate& c) {
    return c.join->suspect &&
           !std::ranges::binary_search(summary.holders, c.replica, {}, &Candidate::replica);
  });
  if (!doubtful.empty()) return Ask{std::move(doubtful), Request::Kind::kDiscard};
  if (summary.newest) {
    const Comparison comparison = Compare(*s.last_quorum, *summary.newest);
    if (auto decision = ResolveDifference(s, summary, comparison)) return *std::move(decision);
    if (summary.newest->step >= s.total_steps) return Conclude(s, candidates, summary, comparison);
    if (auto decision = JudgeBreak(s, summary)) return *std::move(decision);
  }
  if (std::optional<Decision> decision = HandleLeavers(s, candidates, summary))
    return *std::move(decision);
  if (!summary.stragglers.empty() && (!summary.newest || AwaitStragglers(s, summary))) {
    return Wait{Cause::kStragglers, summary.stragglers, /*needs_all=*/!s.grace_over};
  }
  if (summary.newest) return FormToTrain(s, candidates, {.base = *summary.newest});
  if (!summary.unaccounted.empty()) return Wait{Cause::kHolders, summary.unaccounted};
  return StartFromNewest(s, candidates);
}

std::string Describe(const decision::Wait& wait, const DecisionInput& s) {
  const std::string ranks = HumanRanks(wait.ranks);
  const int size = s.replica_table.ranks_per_replica();
  const std::string minimum =
      absl::StrFormat("--min-replicas (%d%s)", s.options.min_replicas,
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
