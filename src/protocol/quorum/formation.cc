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

std::vector<Candidate> Candidates(const Roster& roster) {
  std::vector<Candidate> candidates;
  for (const auto& [replica, process] : roster.processes()) {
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
std::vector<ReplicaId> ExpectedRanks(const Roster& roster, const Predicate& wanted) {
  std::vector<ReplicaId> ranks;
  for (int i = 0; i < roster.expected(); ++i) {
    if (wanted(roster.Expected(i))) ranks.push_back(roster.Expected(i));
  }
  return ranks;
}

// No new process can get in.
bool IsClosed(const Situation& s) { return s.options.shrink_only && s.history; }

// A host that was taken out may come back, so the job waits where it would otherwise fail.
bool MayRefill(const Situation& s) { return s.roster.has_vacancy() && !IsClosed(s); }

// Not to be waited for: its supervisor has given up on it, or it is lost and cannot be replaced.
bool IsRetired(const Situation& s, ReplicaId replica) {
  if (s.roster.outlook(replica) == Roster::Outlook::kRetired) return true;
  if (!IsClosed(s)) return false;
  const ReplicaRecord* process = s.roster.Find(replica);
  if (process != nullptr && !process->monitored()) return true;
  if (process != nullptr && process->responsive()) return false;
  // The stored state lists only the last quorum, so one that sat out of it may have no record.
  const absl::Time last_sign = process != nullptr ? process->last_vouched : s.started;
  return s.now - last_sign >= s.options.heartbeat_timeout + s.options.join_timeout;
}

std::vector<ReplicaId> Retired(const Situation& s) {
  return ExpectedRanks(s.roster, [&](ReplicaId replica) { return IsRetired(s, replica); });
}

// The expected replicas that have not joined, and still may.
std::vector<ReplicaId> Absentees(const Situation& s) {
  return ExpectedRanks(s.roster, [&](ReplicaId replica) {
    return UsableJoin(s.roster.Find(replica)) == nullptr && !IsRetired(s, replica);
  });
}

// The absentees that are known to be on their way.
std::vector<ReplicaId> Arriving(const Situation& s) {
  std::vector<ReplicaId> ranks = Absentees(s);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.roster.Find(replica);
    return (IsClosed(s) || s.roster.outlook(replica) != Roster::Outlook::kRestarting) &&
           (process == nullptr || !process->responsive());
  });
  return ranks;
}

decision::Fail TooFewRemain(const Situation& s) {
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
bool HasDiedOut(const Situation& s) {
  return IsClosed(s) && s.history_complete && s.history->left_at == absl::InfinitePast() &&
         std::ranges::all_of(s.history->seats, [](const auto& seat) { return seat.second.dead; }) &&
         Absentees(s).empty();
}

// How the members of the last quorum stand.
struct Survey {
  std::optional<Version> newest;       // Of the current versions that they have brought.
  std::vector<ReplicaId> unaccounted;  // May hold the state, and have not joined.
  std::vector<ReplicaId> stragglers;   // Those of the unaccounted that are responsive.
  bool straggler_is_busy = false;
  std::vector<Candidate> holders;  // Those that bring `newest`.
};

Survey SurveySeats(const Situation& s, const History& history) {
  Survey survey;
  for (const auto& [replica, seat] : history.seats) {
    if (seat.dead) continue;
    const ReplicaRecord* process = s.roster.Find(replica, seat.incarnation);
    if (const Join* join = UsableJoin(process)) {
      if (join->reloaded == history.header.id) continue;
      survey.holders.push_back({replica, join});
      KeepNewest(survey.newest, history.BroughtBy(*join));
      if (history.left_with && join->Brings(*history.left_with))
        KeepNewest(survey.newest, history.left_with);
      continue;
    }
    const absl::Time last_vouched = process != nullptr ? process->last_vouched : seat.last_vouched;
    if (s.now - last_vouched >= s.options.rollback_after) continue;
    survey.unaccounted.push_back(replica);
    if (process == nullptr || !process->responsive()) continue;
    survey.stragglers.push_back(replica);
    survey.straggler_is_busy |= s.now - process->last_busy < s.options.heartbeat_timeout;
  }
  std::erase_if(survey.holders, [&](const Candidate& c) {
    return !survey.newest || !c.join->Brings(*survey.newest);
  });
  return survey;
}

// The join timeout is for one that is stuck. One that is at work has the step timeout.
std::optional<Decision> AwaitStragglers(const Situation& s, const Survey& survey) {
  if (survey.stragglers.empty() || (s.grace_over && !survey.straggler_is_busy)) return std::nullopt;
  return Wait{Cause::kStragglers, survey.stragglers};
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
std::optional<Decision> AskForReports(const Situation& s, const Survey& survey) {
  const bool awaits_stragglers = AwaitStragglers(s, survey).has_value();
  return AskThose(survey.holders, Request::Kind::kReport, *survey.newest, [&](const Join& join) {
    if (join.version != survey.newest) return true;
    // The request would end its vote on the next step, which a straggler may have committed.
    return join.can_hash && !(join.prepared && awaits_stragglers);
  });
}

// What the members' hashes say of the newest state.
struct Comparison {
  bool disputed = false;
  std::optional<std::uint64_t> sound;  // The hash of all, or else of a majority.
};

Comparison Compare(const History& history, const Version& version) {
  Comparison result;
  absl::btree_map<std::uint64_t, int> counts;
  int reports = 0;
  for (const auto& [replica, seat] : history.seats) {
    if (!seat.report || seat.report->version != version || !seat.report->hash) continue;
    result.disputed |= seat.report->suspect;
    ++counts[*seat.report->hash];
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
std::optional<Decision> Arbitrate(const Situation& s, const Survey& survey,
                                  const Comparison& comparison) {
  if (!comparison.disputed) return std::nullopt;
  if (auto ask = AskForReports(s, survey)) return ask;
  std::vector<ReplicaId> unsound = RanksOf(survey.holders, [&](const Candidate& c) {
    return !comparison.sound || c.join->hash != comparison.sound;
  });
  if (unsound.empty()) return std::nullopt;
  if (auto wait = AwaitStragglers(s, survey)) return wait;
  return decision::Discredit{std::move(unsound), *survey.newest, /*tie=*/!comparison.sound};
}

// A quorum that trains: everyone who can take part, if they are enough.
Decision FormToTrain(const Situation& s, const std::vector<Candidate>& candidates,
                     decision::Form form) {
  const auto benched = [&](const Candidate& c) { return s.guard.IsBenched(s.now, c.replica); };
  const auto needed = [&](const Candidate& c) {
    const bool seated = !s.history || form.rollback ||
                        s.history->SeatOf(c.replica, *s.roster.Find(c.replica)) != nullptr;
    return seated && c.join->Brings(form.base);
  };
  const bool spare_the_benched = std::ranges::none_of(
      candidates, [&](const Candidate& c) { return needed(c) && !benched(c); });
  const auto plays = [&](const Candidate& c) {
    return !benched(c) || (spare_the_benched && needed(c));
  };
  form.members = RanksOf(candidates, plays);
  if (std::ssize(form.members) >= s.options.min_replicas) return form;

  if (std::ssize(candidates) >= s.options.min_replicas) {
    return Wait{Cause::kBenched, RanksOf(candidates, std::not_fn(plays))};
  }
  std::vector<ReplicaId> absent = Absentees(s);
  // If the whole job is being stopped, the rest are about to leave too, and one will save the
  // state.
  const bool just_left = s.history && s.now - s.history->left_at < s.options.heartbeat_timeout;
  if (std::ssize(candidates) + std::ssize(absent) < s.options.min_replicas && !just_left &&
      !MayRefill(s) && !Retired(s).empty()) {
    return TooFewRemain(s);
  }
  return Wait{Cause::kTooFew, std::move(absent)};
}

// A checkpoint may have come since the replicas started.
std::optional<Decision> Reload(const Situation& s, const std::vector<Candidate>& candidates,
                               std::vector<ReplicaId> absent) {
  auto ask = AskThose(candidates, Request::Kind::kReload, {}, [&](const Join& join) {
    return join.stored != Stored::kNoFolder && join.reloaded != s.history->header.id;
  });
  if (ask) return ask;
  std::erase_if(absent, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.roster.Find(replica);
    return process == nullptr || !process->asked || !process->responsive();
  });
  if (absent.empty()) return std::nullopt;
  return Wait{Cause::kRestarts, std::move(absent)};
}

absl::Status NoStateError(const Situation& s) {
  if (!s.history) {
    return absl::DataLossError("the job failed: no replica has a usable state to start from");
  }
  if (!s.history->difference_counted) {
    return absl::DataLossError(
        "the job failed: every holder of the state is gone, and no other replica has a whole one");
  }
  return absl::DataLossError(absl::StrFormat(
      "the job failed: the replicas' states differ in %s, and there is neither a majority nor a "
      "checkpoint to go back to. %s",
      s.history->difference, kDifferenceAdvice));
}

// The first quorum, and a rollback: no history constrains the base.
Decision StartFromNewest(const Situation& s, const std::vector<Candidate>& candidates) {
  const bool rollback = s.history.has_value();
  std::optional<Version> newest;
  std::optional<Version> fresh;
  for (const Candidate& candidate : candidates) {
    const std::optional<Version>& version = candidate.join->version;
    KeepNewest(version && version->quorum == QuorumId{} ? fresh : newest, version);
  }
  // A fresh state may have come from the program's own checkpoint.
  if (fresh && (!newest || fresh->step > newest->step)) newest = fresh;

  std::vector<ReplicaId> absent = Absentees(s);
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
bool TransferHelps(const Situation& s, const std::vector<Candidate>& candidates,
                   const Version& base) {
  return s.transfer_quorums < kMaxTransferQuorums &&
         std::ranges::any_of(
             candidates,
             [&](const Candidate& c) {
               const bool seated =
                   s.history->SeatOf(c.replica, *s.roster.Find(c.replica)) != nullptr;
               // One that has the state but no seat cannot carry the job on until it gets one.
               const bool served = c.join->Brings(base) && (seated || base.step >= s.total_steps);
               const bool wants = base.step >= s.total_steps ? !c.join->quits() : !c.join->leaving;
               return wants && !served;
             });
}

Decision FormToTransfer(const Situation& s, const std::vector<Candidate>& candidates,
                        const Survey& survey) {
  if (auto wait = AwaitStragglers(s, survey)) return *wait;
  const auto takes_part = [&](const Candidate& c) {
    return !c.join->quits() || c.join->Brings(*survey.newest);
  };
  return decision::Form{
      .base = *survey.newest, .members = RanksOf(candidates, takes_part), .transfer_only = true};
}

// Those on their way that might not find the final checkpoint where they are.
std::vector<ReplicaId> ArrivingWithoutCheckpoint(const Situation& s, const Survey& survey) {
  absl::btree_set<std::string> hosts;
  for (const Candidate& holder : survey.holders) {
    if (holder.join->stored != Stored::kNoFolder) hosts.insert(s.roster.Find(holder.replica)->host);
  }
  std::vector<ReplicaId> ranks = Arriving(s);
  std::erase_if(ranks, [&](ReplicaId replica) {
    const ReplicaRecord* process = s.roster.Find(replica);
    return process != nullptr &&
           (hosts.contains(process->host) || s.history->IsHolder(replica, *process));
  });
  return ranks;
}

// Rule 6: the job is finished once its last state is agreed and stored.
Decision Conclude(const Situation& s, const std::vector<Candidate>& candidates, Survey survey,
                  const Comparison& comparison) {
  if (auto ask = AskForReports(s, survey)) return *ask;
  const auto is_saving = [&](ReplicaId replica) {
    return s.roster.Find(replica)->asked == Request::Kind::kSave;
  };
  if (!std::ranges::all_of(survey.stragglers, is_saving)) {
    if (auto wait = AwaitStragglers(s, survey)) return *wait;
  }
  if (std::ranges::none_of(survey.holders, [](const Candidate& c) {
        return c.join->stored == Stored::kYes || c.join->stored == Stored::kNoFolder;
      })) {
    auto ask = AskThose(survey.holders, Request::Kind::kSave, *survey.newest,
                        [](const Join& join) { return join.stored == Stored::kNo; });
    if (ask) return *ask;
    if (auto wait = AwaitStragglers(s, survey)) return *wait;
    return decision::Fail{absl::DataLossError(
        absl::StrFormat("the job failed: its final state, of step %d, could not be saved: %s",
                        survey.newest->step, survey.holders.front().join->save_error))};
  }
  if (TransferHelps(s, candidates, *survey.newest)) return FormToTransfer(s, candidates, survey);
  const bool stopping =
      std::ranges::all_of(survey.holders, [](const Candidate& c) { return c.join->quits(); });
  if (!s.grace_over && !stopping && s.transfer_quorums < kMaxTransferQuorums) {
    std::vector<ReplicaId> arriving = ArrivingWithoutCheckpoint(s, survey);
    if (!arriving.empty()) return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Finalize{*survey.newest, comparison.sound};
}

// What to do if a member has left its loop, and none is known to go on.
std::optional<Decision> JudgeBreak(const Situation& s, const Survey& survey) {
  std::optional<std::int64_t> first_step;
  for (const Candidate& c : survey.holders) {
    if (c.join->breaks()) KeepEarliest(first_step, s.roster.Find(c.replica)->first_step);
  }
  // One that has yet to hear of the last commit may well break after it. One that came later than
  // those that break has no say, as what its loop counts, such as patience or time, began afresh.
  const auto goes_on = [&](const Candidate& c) {
    return !c.join->leaving && c.join->version == survey.newest &&
           s.roster.Find(c.replica)->first_step <= first_step;
  };
  if (!first_step || std::ranges::any_of(survey.holders, goes_on)) return std::nullopt;
  auto ask = AskThose(survey.holders, Request::Kind::kReport, *survey.newest,
                      [&](const Join& join) { return join.version != survey.newest; });
  if (ask) return ask;
  if (auto wait = AwaitStragglers(s, survey)) return wait;
  return decision::Stop{survey.newest->step};
}

Decision HandOver(const Situation& s, const std::vector<Candidate>& candidates,
                  const Survey& survey, ReplicaId last_holder) {
  if (TransferHelps(s, candidates, *survey.newest)) return FormToTransfer(s, candidates, survey);
  const Join& join = *s.roster.Find(last_holder)->join;
  const bool unsaved = join.stored == Stored::kNo || join.version != survey.newest;
  if (unsaved && join.stored != Stored::kNoFolder && survey.newest->quorum != QuorumId{} &&
      join.Brings(*survey.newest)) {
    if (!survey.stragglers.empty() && s.waited < kTimeToCompare) {
      return Wait{Cause::kStragglers, survey.stragglers};
    }
    if (auto ask = AskForReports(s, survey)) return *ask;
    return Ask{{last_holder}, Request::Kind::kSave, *survey.newest};
  }
  std::vector<ReplicaId> arriving = Arriving(s);
  std::erase_if(arriving, [&](ReplicaId replica) {
    return std::ranges::binary_search(survey.stragglers, replica);
  });
  if (!arriving.empty() && !s.grace_over && join.departure != Departure::kError) {
    return Wait{Cause::kRestarts, std::move(arriving)};
  }
  return decision::Release{{{last_holder, Released{.newest = survey.newest}}}};
}

// The holder of the state that is to stay while others leave. If all want to, it is the last of
// those that are ready to save it.
std::optional<ReplicaId> Keeper(const Situation& s) {
  std::optional<ReplicaId> keeper;
  if (!s.history) return keeper;
  bool ready = false;
  for (const auto& [replica, seat] : s.history->seats) {
    const ReplicaRecord& process = *s.roster.Find(replica);
    if (!s.history->IsHolder(replica, process)) continue;
    if (process.join ? !process.join->leaving : !process.terminating) return replica;
    const bool has_come = process.join || process.asked;
    if (has_come || !ready) keeper = replica;
    ready |= has_come;
  }
  return keeper;
}

// What to do about those that ask to leave, if any do.
std::optional<Decision> SeeOff(const Situation& s, const std::vector<Candidate>& candidates,
                               const Survey& survey) {
  const std::optional<ReplicaId> keeper = Keeper(s);
  decision::Release release;
  bool keeper_leaves = false;
  for (const auto& [replica, join] : candidates) {
    if (!join->leaving) continue;
    const bool holds = survey.newest && s.history->IsHolder(replica, *s.roster.Find(replica));
    if (holds && replica == keeper) {
      keeper_leaves = true;
    } else if (holds || !join->breaks() || survey.stragglers.empty() || s.grace_over) {
      // Otherwise the stragglers may break too, and this one is then owed their state.
      const bool others = keeper && replica != keeper;
      release.answers.emplace_back(replica, Released{others, !holds, survey.newest});
    }
  }
  if (!release.answers.empty()) return release;
  if (keeper_leaves) return HandOver(s, candidates, survey, *keeper);
  return std::nullopt;
}

}  // namespace

Decision Decide(const Situation& s) {
  const std::vector<Candidate> candidates = Candidates(s.roster);
  if (candidates.empty()) return HasDiedOut(s) ? Decision(TooFewRemain(s)) : Wait{};
  if (s.history && !s.history_complete) {
    return Wait{Cause::kReports,
                ExpectedRanks(s.roster, [&](ReplicaId r) { return s.roster.Find(r) == nullptr; })};
  }

  const Survey survey = s.history ? SurveySeats(s, *s.history) : Survey{};
  // A state that was seen to differ counts only where it can still be compared.
  std::vector<ReplicaId> doubtful = RanksOf(candidates, [&](const Candidate& c) {
    return c.join->suspect &&
           !std::ranges::binary_search(survey.holders, c.replica, {}, &Candidate::replica);
  });
  if (!doubtful.empty()) return Ask{std::move(doubtful), Request::Kind::kDiscard};
  if (survey.newest) {
    const Comparison comparison = Compare(*s.history, *survey.newest);
    if (auto decision = Arbitrate(s, survey, comparison)) return *std::move(decision);
    if (survey.newest->step >= s.total_steps) return Conclude(s, candidates, survey, comparison);
    if (auto decision = JudgeBreak(s, survey)) return *std::move(decision);
  }
  if (std::optional<Decision> decision = SeeOff(s, candidates, survey)) return *std::move(decision);
  if (!survey.stragglers.empty() && (!survey.newest || AwaitStragglers(s, survey))) {
    return Wait{Cause::kStragglers, survey.stragglers, /*needs_all=*/!s.grace_over};
  }
  if (survey.newest) return FormToTrain(s, candidates, {.base = *survey.newest});
  if (!survey.unaccounted.empty()) return Wait{Cause::kHolders, survey.unaccounted};
  return StartFromNewest(s, candidates);
}

std::string Describe(const decision::Wait& wait, const Situation& s) {
  const std::string ranks = HumanRanks(wait.ranks);
  const int size = s.roster.ranks_per_replica();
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
    case Cause::kBenched:
      return absl::StrFormat("waiting for %s to come off the bench for a failing link, to reach %s",
                             ranks, minimum);
  }
  return "";
}

}  // namespace muster
