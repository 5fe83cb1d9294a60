#include "protocol/store/barriers.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"

namespace muster::store {
namespace {

constexpr std::size_t kFailuresKept = 16;
// A restarted process comes to those of the set-up again, however many have passed since.
constexpr std::uint64_t kFirstRoundsKept = 256;

std::string NameOf(const std::string& id) { return "barrier " + Quoted(id); }

absl::Status UnknownRoundError(const std::string& id, int rank) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "rank %d was restarted, and %s is used more than once, so it is unknown which round this "
      "call is for; put the round's number in the barrier's name",
      rank, NameOf(id)));
}

absl::Status StillInDoubtError(const HeldCalls::Call& call) {
  return absl::DeadlineExceededError(absl::StrFormat(
      "rank %d was restarted after %s had passed, and within %s the others neither came to it "
      "again nor went on to another. If it is used once, give it a longer timeout; if not, put the "
      "round's number in the barrier's name",
      call.rank, NameOf(call.barrier), HumanDuration(call.timeout)));
}

}  // namespace

void Barriers::Arrive(absl::Time now, CallId call, int rank, const Barrier& request,
                      const Membership& membership, Outbox& outbox) {
  // An error that is not a round's gives the counter before the caller's, so that it tries again.
  const auto refuse = [&](absl::Status error) {
    outbox.Answer(call, Reply{std::move(error), std::max<std::int64_t>(request.counter, 0) - 1});
  };
  if (request.id.size() > kMaxKeyBytes) {
    return refuse(absl::ResourceExhaustedError(absl::StrFormat(
        "the id of %s is over the limit of %s", NameOf(request.id), HumanBytes(kMaxKeyBytes))));
  }
  if (request.counter < 0 || request.counter == std::numeric_limits<std::int64_t>::max()) {
    return outbox.Answer(call,
                         Reply{absl::InternalError("a barrier's counter is out of range"), -1});
  }

  auto barrier = table_.find(request.id);
  const Series* known = barrier == table_.end() ? nullptr : &barrier->second;
  review_due_ = true;
  if (known != nullptr && IsInDoubt(*known, rank, request, membership)) {
    const absl::Duration timeout = std::max(request.timeout, absl::ZeroDuration());
    return held_.Add(call, {request.id, rank, request.counter, timeout, now + timeout});
  }
  if (const auto past = known != nullptr ? Replay(*known, request) : std::nullopt) {
    return outbox.Answer(call, *past);
  }
  const absl::StatusOr<RankSet> ranks = RankSet::Of(request.ranks, membership.count());
  const bool opens = Opens(known, request);
  if (opens && request.replay) {
    // A call that is wrong by itself should not use up a round, or fix the series's ranks.
    const Table::value_type fresh = {request.id, Series{.counter = request.counter}};
    if (absl::Status error = Check(fresh, rank, request.counter, ranks); !error.ok())
      return refuse(std::move(error));
  }
  if (opens) {
    if (open_.size() >= kMaxCount || open_bytes_ >= kMaxBytes) {
      return refuse(absl::ResourceExhaustedError(
          absl::StrFormat("%d barriers are open, and the limit is %d or %s", open_.size(),
                          kMaxCount, HumanBytes(kMaxBytes))));
    }
    barrier = table_
                  .try_emplace(request.id, Series{.counter = request.counter - 1,
                                                  .known_from = request.counter})
                  .first;
    Open(now, barrier, request, ranks);
  } else if (known == nullptr) {
    return outbox.Answer(
        call, Reply{absl::InternalError(absl::StrFormat("%s is new, but rank %d is at its round %d",
                                                        NameOf(request.id), rank, request.counter)),
                    -1});
  }

  Series& series = barrier->second;
  const bool wildcard = recoverable_ && !request.replay && request.counter == 0;
  absl::Status error = Check(*barrier, rank, wildcard ? series.counter : request.counter, ranks);
  if (error.ok() && opens && !recoverable_) {
    if (const std::optional<std::string> why = membership.WhyNotAll(*ranks)) {
      error = absl::InternalError(absl::StrCat(NameOf(request.id), " cannot be reached: ", *why));
    }
  }
  if (!error.ok() || !series.open) {
    outbox.Answer(call, Reply{error.ok() ? series.result : error, series.counter});
    // A stray call from outside does not spoil a round for those who are in it.
    if (series.open && (opens || series.ranks->contains(rank))) End(barrier, error, outbox);
    return;
  }

  Withdraw(barrier, rank, absl::CancelledError("a later call has replaced this one"), outbox);
  series.arrived[rank] = call;
  if (series.missing) series.missing->Arrive(rank);
  calls_[call] = {barrier, rank};
  if (std::ssize(series.arrived) < series.ranks->size()) return;
  if (FirstPass(series) == series.counter) {
    series.generation = membership.generation();
    series.stages_finished = membership.phase().finished;
  }
  End(barrier, absl::OkStatus(), outbox);
}

// The first round that is remembered and has not failed. It may be yet to end.
std::int64_t Barriers::FirstPass(const Series& series) {
  std::int64_t round = series.known_from;
  while (round < std::numeric_limits<std::int64_t>::max() && series.failures.contains(round))
    ++round;
  return round;
}

// Rounds that failed let nobody through, and later ones are asked for only after this one.
bool Barriers::IsInDoubt(const Series& series, int rank, const Barrier& request,
                         const Membership& membership) {
  if (!request.replay || membership.generation(rank) <= series.generation) return false;
  const bool over =
      series.open ? request.counter < series.counter : request.counter <= series.counter;
  return over && request.counter == FirstPass(series) && series.ranks && series.ranks->size() > 1;
}

void Barriers::NoteBlocked(CallId call, int rank) {
  blocked_[call] = {rank, rounds_finished_};
  review_due_ = true;
}

void Barriers::NoteUnblocked(CallId call) { blocked_.erase(call); }

void Barriers::ReviewHeld(absl::Time now, const Membership& membership, Outbox& outbox) {
  review_due_ |= std::exchange(reviewed_phase_, membership.phase()) != membership.phase();
  if (std::exchange(review_due_, false)) {
    std::vector<CallId> refused;
    std::vector<CallId> passed;
    for (const auto& [id, held] : held_.by_barrier()) {
      const auto barrier = table_.find(id);
      if (barrier == table_.end() || barrier->second.counter != FirstPass(barrier->second)) {
        for (const auto& [rank, call] : held) refused.push_back(call);
      } else {
        std::ranges::copy(Replaying(barrier->second, held, membership), std::back_inserter(passed));
      }
    }
    for (const CallId id : refused) {
      const HeldCalls::Call call = held_.Take(id);
      outbox.Answer(id, Reply{UnknownRoundError(call.barrier, call.rank), call.counter - 1});
    }
    for (const CallId id : passed) outbox.Answer(id, Reply{.number = held_.Take(id).counter});
  }
  while (held_.next_deadline() <= now) {
    const CallId id = held_.next_to_expire();
    const HeldCalls::Call call = held_.Take(id);
    outbox.Answer(id, Reply{StillInDoubtError(call), call.counter - 1});
  }
}

// The held calls that can only be for the round that has passed.
std::vector<CallId> Barriers::Replaying(const Series& series, const HeldCalls::Keys& held,
                                        const Membership& membership) const {
  const bool all = NoneCanOpenAnother(series, membership);
  const bool training_since = membership.phase().begun > series.stages_finished;
  // Later rounds of other barriers, which did not pass. A rank that one of them needs has not been
  // past it, and so has not come to a next round of this one.
  std::vector<const Series*> unpassed;
  for (const auto& [deadline, id] : open_) {
    const Series& other = table_.at(id);
    if (std::ranges::any_of(other.arrived, [&](const auto& arrival) {
          return series.ranks->contains(arrival.first);
        })) {
      unpassed.push_back(&other);
    }
  }
  if (const auto failed = last_failed_ ? table_.find(*last_failed_) : table_.end();
      failed != table_.end()) {
    const Series& other = failed->second;
    if (!other.result.ok() && other.ranks && other.finished_as > series.finished_as) {
      unpassed.push_back(&other);
    }
  }

  std::vector<CallId> calls;
  if (!all && !training_since && unpassed.empty()) return calls;
  for (const HeldCalls::Key& key : held) {
    const int rank = key.first;
    const auto needs_it = [&](const Series* other) { return other->ranks->contains(rank); };
    if (all || (training_since && membership.stages_begun(rank) <= series.stages_finished) ||
        std::ranges::any_of(unpassed, needs_it)) {
      calls.push_back(key.second);
    }
  }
  return calls;
}

// One of its ranks has come to its program's end, or each is waiting for something else.
bool Barriers::NoneCanOpenAnother(const Series& series, const Membership& membership) const {
  const RankSet& ranks = *series.ranks;
  if (membership.connected() + membership.failed() < membership.count()) {
    for (int i = 0; i < ranks.size(); ++i) {
      if (membership.rank(ranks[i]).state == RankState::kDisconnected) return true;
    }
  }
  // Until training is over, a rank that has failed is expected to have a successor.
  const Phase phase = membership.phase();
  const bool finished = phase.finished > 0 && phase.finished == phase.begun;
  const std::size_t most = held_.size() + blocked_.size() + (finished ? membership.failed() : 0);
  if (std::cmp_less(most, ranks.size())) return false;

  absl::btree_set<int> blocked;
  for (const auto& [call, wait] : blocked_) {
    // One from before the round is another thread's, and holds nothing up.
    if (wait.since >= series.finished_as) blocked.insert(wait.rank);
  }
  for (int i = 0; i < ranks.size(); ++i) {
    const int rank = ranks[i];
    const bool failed = membership.rank(rank).state == RankState::kFailed;
    if (failed ? !finished : !blocked.contains(rank) && !held_.AnyOf(rank)) return false;
  }
  return true;
}

// A round that is over, for a caller that is late, lost its answer or has been restarted.
std::optional<Reply> Barriers::Replay(const Series& series, const Barrier& request) {
  if (!request.replay || request.counter >= series.counter) return std::nullopt;
  if (request.counter < series.known_from) {
    return Reply{absl::InternalError(
                     absl::StrFormat("round %d of %s is long over, and how it ended is forgotten",
                                     request.counter, NameOf(request.id))),
                 request.counter};
  }
  const auto failure = series.failures.find(request.counter);
  return Reply{failure != series.failures.end() ? failure->second : absl::OkStatus(),
               request.counter};
}

bool Barriers::Opens(const Series* series, const Barrier& request) const {
  if (series == nullptr) return request.counter == 0 || forgot_any_;
  if (series->open) return false;
  return request.counter - 1 == series->counter ||
         (recoverable_ && !request.replay && request.counter == 0);
}

void Barriers::Open(absl::Time now, Ref barrier, const Barrier& request,
                    const absl::StatusOr<RankSet>& ranks) {
  Series& series = barrier->second;
  if (finished_.erase(series.finished_as) > 0) finished_bytes_ -= series.bytes;
  if (!series.ranks && ranks.ok()) series.ranks = *ranks;
  ++series.counter;
  series.open = true;
  series.timeout = std::max(request.timeout, absl::ZeroDuration());
  series.deadline = now + series.timeout;
  series.bytes = 2 * barrier->first.size() + (series.ranks ? series.ranks->bytes() : 0);
  open_bytes_ += series.bytes;
  open_.emplace(series.deadline, barrier->first);
}

absl::Status Barriers::Check(const Table::value_type& barrier, int rank, std::int64_t counter,
                             const absl::StatusOr<RankSet>& ranks) {
  const auto& [id, series] = barrier;
  if (counter != series.counter) {
    return absl::InternalError(absl::StrFormat("%s is at round %d, but rank %d is at round %d",
                                               NameOf(id), series.counter, rank, counter));
  }
  if (!ranks.ok()) return WithContext(ranks.status(), NameOf(id));
  if (series.ranks && *ranks != *series.ranks) {
    return absl::InvalidArgumentError(absl::StrFormat("%s is for %s, but rank %d named %s",
                                                      NameOf(id), series.ranks->Describe(), rank,
                                                      ranks->Describe()));
  }
  if (ranks->contains(rank)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is for %s, and not for rank %d", NameOf(id), ranks->Describe(), rank));
}

absl::Status Barriers::Cancel(int rank, const CancelBarrier& request, Outbox& outbox) {
  const auto barrier = table_.find(request.id);
  if (barrier == table_.end() || !barrier->second.open ||
      barrier->second.counter != request.counter) {
    return absl::FailedPreconditionError(
        absl::StrFormat("round %d of %s is not open", request.counter, NameOf(request.id)));
  }
  End(barrier,
      absl::CancelledError(absl::StrFormat("rank %d cancelled %s", rank, NameOf(request.id))),
      outbox);
  return absl::OkStatus();
}

bool Barriers::Abandon(CallId call) {
  if (held_.contains(call)) {
    held_.Take(call);
    return true;
  }
  const auto entry = calls_.extract(call);
  if (!entry) return false;
  const auto [barrier, rank] = entry.mapped();
  Series& series = barrier->second;
  series.arrived.erase(rank);
  if (series.arrived.empty()) series.missing.reset();
  if (series.missing) series.missing->Withdraw(rank);
  return true;
}

std::optional<MissingRanks> Barriers::MissingFrom(CallId call) {
  const auto entry = calls_.find(call);
  if (entry == calls_.end()) return std::nullopt;
  Series& series = entry->second.first->second;
  if (!series.missing) {
    series.missing.emplace(*series.ranks, [&](int rank) { return !series.arrived.contains(rank); });
  }
  return series.missing->missing();
}

void Barriers::OnDeparture(const Membership::Departure& departure, Outbox& outbox) {
  review_due_ = true;
  while (const std::optional<CallId> call = held_.AnyOf(departure.rank)) {
    outbox.Answer(*call,
                  Reply{absl::AbortedError(departure.reason), held_.Take(*call).counter - 1});
  }
  std::vector<Ref> affected;
  for (const auto& [deadline, id] : open_) {
    const auto barrier = table_.find(id);
    if (barrier->second.ranks->contains(departure.rank)) affected.push_back(barrier);
  }
  for (const Ref barrier : affected) {
    const absl::Status error = absl::InternalError(
        absl::StrCat(NameOf(barrier->first), " cannot be reached: ", departure.reason));
    if (recoverable_) {
      Withdraw(barrier, departure.rank, error, outbox);
    } else {
      End(barrier, error, outbox);
    }
  }
}

void Barriers::Withdraw(Ref barrier, int rank, const absl::Status& status, Outbox& outbox) {
  const auto arrival = barrier->second.arrived.find(rank);
  if (arrival == barrier->second.arrived.end()) return;
  outbox.Answer(arrival->second, Reply{status, barrier->second.counter});
  Abandon(arrival->second);
}

void Barriers::End(Ref barrier, const absl::Status& result, Outbox& outbox) {
  Series& series = barrier->second;
  for (const auto& [rank, call] : std::exchange(series.arrived, {})) {
    calls_.erase(call);
    outbox.Answer(call, Reply{result, series.counter});
  }
  series.open = false;
  series.missing.reset();
  series.result = result;
  if (!result.ok()) series.failures[series.counter] = result;
  if (series.failures.size() > kFailuresKept) {
    series.known_from = series.failures.extract(series.failures.begin()).key() + 1;
  }
  open_.erase({series.deadline, barrier->first});
  open_bytes_ -= series.bytes;
  outbox.record.barriers.push_back(RecordOf(*barrier));
  Retire(barrier);
}

void Barriers::Retire(Ref barrier) {
  Series& series = barrier->second;
  finished_bytes_ += series.bytes;
  series.finished_as = ++rounds_finished_;
  finished_[series.finished_as] = barrier;
  if (!series.result.ok()) last_failed_ = barrier->first;

  while (finished_.size() > kMaxCount || finished_bytes_ > kMaxBytes) {
    const auto entry =
        finished_bytes_ > kMaxBytes ? finished_.begin() : finished_.upper_bound(kFirstRoundsKept);
    const Ref oldest = entry->second;
    finished_.erase(entry);
    finished_bytes_ -= oldest->second.bytes;
    table_.erase(oldest);
    forgot_any_ = true;
  }
}

Record::Series Barriers::RecordOf(const Table::value_type& barrier) {
  const auto& [id, series] = barrier;
  return {.id = id,
          .ranks = series.ranks ? std::optional(series.ranks->listed()) : std::nullopt,
          .counter = series.counter - (series.open ? 1 : 0),
          .result = series.result,
          .failures = series.failures,
          .known_from = series.known_from,
          .generation = series.generation,
          .stages_finished = series.stages_finished};
}

void Barriers::Restore(const Record& record, int rank_count) {
  forgot_any_ = true;
  for (const Record::Series& stored : record.barriers) {
    const auto barrier = table_.try_emplace(stored.id).first;
    Series& series = barrier->second;
    if (finished_.erase(series.finished_as) > 0) finished_bytes_ -= series.bytes;
    series = {.counter = stored.counter,
              .result = stored.result,
              .failures = stored.failures,
              .known_from = stored.known_from,
              .generation = stored.generation,
              .stages_finished = stored.stages_finished};
    if (stored.ranks) {
      if (auto ranks = RankSet::Of(*stored.ranks, rank_count); ranks.ok()) series.ranks = *ranks;
    }
    series.bytes = 2 * stored.id.size() + (series.ranks ? series.ranks->bytes() : 0);
    Retire(barrier);
  }
}

void Barriers::Snapshot(Record& record) const {
  for (const auto& [order, barrier] : finished_) record.barriers.push_back(RecordOf(*barrier));
  for (const auto& [deadline, id] : open_) {
    const Table::value_type& barrier = *table_.find(id);
    if (barrier.second.counter > barrier.second.known_from) {
      record.barriers.push_back(RecordOf(barrier));
    }
  }
}

void Barriers::Reset(const absl::Status& why, Outbox& outbox) {
  for (const auto& [call, arrival] : calls_) outbox.Answer(call, why);
  for (const auto& [id, held] : held_.by_barrier()) {
    for (const auto& [rank, call] : held) outbox.Answer(call, why);
  }
  *this = Barriers(recoverable_);
}

void Barriers::Expire(absl::Time now, Outbox& outbox) {
  while (!open_.empty() && open_.begin()->first <= now) {
    const auto barrier = table_.find(open_.begin()->second);
    End(barrier,
        absl::DeadlineExceededError(
            absl::StrFormat("%s did not reach %s within %s", Missing(barrier->second),
                            NameOf(barrier->first), HumanDuration(barrier->second.timeout))),
        outbox);
  }
}

absl::Time Barriers::next_deadline() const {
  return std::min(held_.next_deadline(),
                  open_.empty() ? absl::InfiniteFuture() : open_.begin()->first);
}

std::string Barriers::Missing(const Series& series) {
  return series.ranks->Describe([&](int rank) { return !series.arrived.contains(rank); });
}

void Barriers::Summarize(Summary& summary) const {
  constexpr std::size_t kMaxShown = 16;
  summary.barriers = table_.size();
  for (const auto& [deadline, id] : open_) {
    if (summary.waits.size() >= kMaxShown) break;
    summary.waits.push_back(
        absl::StrFormat("waiting for %s to reach %s", Missing(table_.at(id)), NameOf(id)));
  }
  for (const auto& [id, held] : held_.by_barrier()) {
    if (summary.waits.size() >= kMaxShown) break;
    std::vector<ReplicaId> ranks;
    for (const auto& [rank, call] : held) ranks.push_back(ReplicaId{rank});
    summary.waits.push_back(absl::StrFormat(
        "waiting for the others to go on from %s, before restarted %s may pass it again",
        NameOf(id), HumanRanks(ranks)));
  }
}

}  // namespace muster::store
