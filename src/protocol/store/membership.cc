#include "protocol/store/membership.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/time.h"
#include "protocol/store/rank_set.h"

namespace muster::store {
namespace {

constexpr absl::Duration kReminderInterval = absl::Seconds(5);

std::string ReplacedText(int rank) {
  const std::string which = rank < 0 ? "this one's rank" : absl::StrFormat("rank %d", rank);
  return absl::StrFormat(
      "a later process has taken over %s; if that was not meant, give each process its own", which);
}

// A protocol that does not name the incarnation is taken to mean the current one.
bool Matches(const Caller& caller, const RankInfo& rank) {
  return caller.incarnation == Incarnation{} || caller.incarnation == rank.incarnation;
}

}  // namespace

Membership::Membership(const Options& options) : options_(options) { Resize(options.ranks); }

void Membership::Resize(int count) {
  ranks_.resize(count);
  for (int id = 0; id < count; ++id) ranks_[id].info.rank = id;
  ++version_;
  snapshot_.reset();
}

absl::Status Membership::CheckId(int rank) const {
  if (rank >= 0 && rank < count()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no rank %d in a job of %d", rank, count()));
}

absl::Status Membership::CheckNotReplaced(const Caller& caller) const {
  if (!replaced_.contains(caller.incarnation)) return absl::OkStatus();
  return absl::AbortedError(ReplacedText(caller.rank));
}

absl::Status Membership::CheckNotFailed(const Caller& caller) const {
  if (!failed_.contains(caller.rank) || rank(caller.rank).incarnation != caller.incarnation)
    return absl::OkStatus();
  return CheckConnected(caller);
}

std::optional<std::string> Membership::WhyNotAll(const RankSet& ranks) const {
  for (const int id : failed_) {
    if (ranks.contains(id)) return std::string(rank(id).error.message());
  }
  for (const int id : leaving_) {
    if (ranks.contains(id)) return absl::StrFormat("rank %d is shutting down", id);
  }
  return std::nullopt;
}

absl::Status Membership::CheckConnected(const Caller& caller) const {
  MUSTER_RETURN_IF_ERROR(CheckId(caller.rank));
  const RankInfo& info = rank(caller.rank);
  if (info.state == RankState::kFailed) return absl::AbortedError(info.error.message());
  if (info.state == RankState::kConnected && Matches(caller, info)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("this process is not connected as rank %d", caller.rank));
}

absl::Status Membership::CheckCount(const Caller& caller, const Register& request) {
  if (ranks_.empty() && request.ranks == 0) {
    return absl::FailedPreconditionError(
        "the coordinator does not know how many processes to expect; start it with --nodes");
  }
  if (ranks_.empty() && caller.rank >= 0 && caller.rank < request.ranks &&
      request.ranks <= kMaxRanks) {
    Resize(request.ranks);
  }
  if (request.ranks != 0 && request.ranks != count()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this process is rank %d of %d, but the coordinator's job has %d",
                        caller.rank, request.ranks, count()));
  }
  return CheckId(caller.rank);
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Register& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckCount(caller, request); !error.ok())
    return outbox.Answer(call, error);
  // Not Aborted, which would have the caller try again.
  if (replaced_.contains(caller.incarnation)) {
    return outbox.Answer(call, absl::AlreadyExistsError(ReplacedText(caller.rank)));
  }

  Rank& rank = ranks_[caller.rank];
  const bool is_new = rank.info.incarnation != caller.incarnation;
  if (!options_.recoverable) {
    if (is_new && started_ && rank.info.state == RankState::kDisconnected) {
      return outbox.Answer(
          call, absl::FailedPreconditionError(
                    "this coordinator's job has shut down; start a new coordinator for each job"));
    }
    if (is_new && rank.info.state == RankState::kConnected && !request.proves_death) {
      return outbox.Answer(
          call, absl::AbortedError(absl::StrFormat(
                    "this coordinator's job has a rank %d already; give another job a coordinator "
                    "of its own, or make this one recoverable if the rank was restarted",
                    caller.rank)));
    }
    if (is_new && rank.info.state == RankState::kConnected) {
      Fail(rank,
           absl::AbortedError(absl::StrFormat("rank %d was started a second time", caller.rank)),
           outbox);
    }
    if (rank.info.state == RankState::kFailed) {
      return outbox.Answer(
          call, absl::AbortedError(
                    absl::StrCat(rank.info.error.message(), ", and the job is not recoverable")));
    }
  }
  if (is_new) Replace(rank, caller.incarnation, outbox);
  rank.heartbeat_timeout = request.heartbeat_timeout;
  if (!started_) return AwaitStart(now, call, rank, outbox);
  Connect(now, rank);
  outbox.Answer(call, absl::OkStatus());
}

void Membership::AwaitStart(absl::Time now, CallId call, Rank& rank, Outbox& outbox) {
  Answer(rank, &Rank::registration, absl::AlreadyExistsError("a later call has replaced this one"),
         outbox);
  Park(call, rank, &Rank::registration);
  if (registration_deadline_ == absl::InfiniteFuture()) {
    registration_deadline_ = now + options_.registration_timeout;
  }
  next_reminder_ = std::min(next_reminder_, now + kReminderInterval);
  if (registering_ < count()) return;

  started_ = true;
  registration_deadline_ = next_reminder_ = absl::InfiniteFuture();
  for (Rank& each : ranks_) Connect(now, each);
  AnswerAll(&Rank::registration, absl::OkStatus(), outbox);
}

void Membership::Replace(Rank& rank, Incarnation incarnation, Outbox& outbox) {
  const int id = rank.info.rank;
  Answer(rank, &Rank::registration, absl::AlreadyExistsError(ReplacedText(id)), outbox);
  Answer(rank, &Rank::poll, absl::AbortedError(ReplacedText(id)), outbox);
  if (rank.info.state == RankState::kConnected) {
    departures_.push_back({id, absl::StrFormat("rank %d was restarted", id)});
  }
  SetState(rank, RankState::kDisconnected);
  if (started_) rank.generation = ++generation_;
  rank.stages_begun = 0;

  Fence(std::exchange(rank.info.incarnation, incarnation));
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Heartbeat& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckId(caller.rank); !error.ok()) return outbox.Answer(call, error);
  Rank& rank = ranks_[caller.rank];
  if (rank.info.state == RankState::kFailed) return outbox.Answer(call, CheckConnected(caller));
  if (!Matches(caller, rank.info)) {
    const absl::Status error = absl::AbortedError(absl::StrFormat(
        "a heartbeat for rank %d came from a process that is not registered as it", caller.rank));
    if (!options_.recoverable && rank.info.state == RankState::kConnected)
      Fail(rank, error, outbox);
    return outbox.Answer(call, error);
  }
  // One may be on its way while its rank shuts down.
  if (rank.info.state == RankState::kConnected) {
    Connect(now, rank);
    if (!request.error.empty()) {
      const std::string text = absl::StrFormat("rank %d gave up: %s", caller.rank, request.error);
      Fail(rank, absl::UnavailableError(text), outbox);
    }
  }
  outbox.Answer(call, absl::OkStatus());
}

void Membership::Apply(absl::Time /*now*/, CallId call, const Caller& caller,
                       const PollForError& /*request*/, Outbox& outbox) {
  if (absl::Status error = CheckId(caller.rank); !error.ok()) return outbox.Answer(call, error);
  Rank& rank = ranks_[caller.rank];
  if (rank.info.state == RankState::kFailed) {
    return outbox.Answer(call, absl::FailedPreconditionError(rank.info.error.message()));
  }
  if (!failure_.ok()) return outbox.Answer(call, failure_);
  if (absl::Status error = CheckConnected(caller); !error.ok()) {
    const bool shut_down = started_ && Matches(caller, rank.info);
    return outbox.Answer(call, shut_down ? absl::CancelledError("this rank has shut down") : error);
  }
  Answer(rank, &Rank::poll, absl::CancelledError("a later poll has replaced this one"), outbox);
  Park(call, rank, &Rank::poll);
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Shutdown& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckId(caller.rank); !error.ok()) return outbox.Answer(call, error);
  Rank& rank = ranks_[caller.rank];
  if (!started_ || !Matches(caller, rank.info)) return outbox.Answer(call, CheckConnected(caller));
  if (options_.recoverable || rank.info.state == RankState::kDisconnected) {
    Disconnect(rank, outbox);
    return outbox.Answer(call, absl::OkStatus());
  }
  if (!failure_.ok()) {
    return outbox.Answer(
        call, absl::InternalError(absl::StrCat("cannot shut down together: ", failure_.message())));
  }

  Answer(rank, &Rank::shutdown, absl::CancelledError("a later call has replaced this one"), outbox);
  Park(call, rank, &Rank::shutdown);
  shutdown_deadline_ = std::min(shutdown_deadline_, now + options_.shutdown_timeout);
  if (shutting_down_ < connected_) {
    if (!request.last_call) return;
    leaving_.insert(caller.rank);
    departures_.push_back({caller.rank, absl::StrFormat("rank %d is shutting down", caller.rank)});
    return;
  }
  shutdown_deadline_ = absl::InfiniteFuture();
  for (Rank& each : ranks_) Disconnect(each, outbox);
  AnswerAll(&Rank::shutdown, absl::OkStatus(), outbox);
}

void Membership::Apply(absl::Time /*now*/, CallId call, const Caller& /*caller*/,
                       const Watch& request, Outbox& outbox) {
  if (request.version != version_) return outbox.Answer(call, RankList());
  watchers_[call] = version_;
}

bool Membership::Abandon(CallId call) {
  if (watchers_.erase(call) > 0) return true;
  const auto parked = parked_.find(call);
  if (parked == parked_.end()) return false;
  Outbox unsent;
  Answer(ranks_[parked->second.rank], parked->second.slot, absl::CancelledError(), unsent);
  return true;
}

std::optional<MissingRanks> Membership::MissingFrom(CallId call) {
  const auto parked = parked_.find(call);
  if (parked == parked_.end()) return std::nullopt;
  const auto slot = parked->second.slot;
  std::optional<MissingTracker>* tracker = TrackerOf(slot);
  if (tracker == nullptr) return std::nullopt;
  if (!*tracker)
    tracker->emplace(RankSet::All(count()), [&](int id) { return !(ranks_[id].*slot); });
  return (*tracker)->missing();
}

std::optional<MissingTracker>* Membership::TrackerOf(Slot Rank::* slot) {
  if (slot == &Rank::registration) return &not_registering_;
  return slot == &Rank::shutdown ? &not_shutting_down_ : nullptr;
}

void Membership::Lost(absl::Time now, const Caller& caller, absl::Duration grace) {
  if (!CheckConnected(caller).ok()) return;
  Rank& rank = ranks_[caller.rank];
  rank.lost = true;
  SetDeadline(rank, std::min(rank.deadline, now + grace));
}

void Membership::NotePhase(int first, int size, Phase phase) {
  const Phase before = phase_;
  phase_ = {std::max(before.begun, phase.begun), std::max(before.finished, phase.finished)};
  for (int id = first; CheckId(id).ok() && id - first < size; ++id) {
    int& begun = ranks_[id].stages_begun;
    if (begun < phase.begun || phase_ != before) changed_.insert(id);
    begun = std::max(begun, phase.begun);
  }
}

void Membership::Expire(absl::Time now, Outbox& outbox) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Rank& rank = ranks_[deadlines_.begin()->second];
    const std::string why =
        rank.lost ? "its connection closed"
                  : "it sent no heartbeat for " + HumanDuration(rank.heartbeat_timeout);
    Fail(rank, absl::UnavailableError(absl::StrFormat("rank %d failed: %s", rank.info.rank, why)),
         outbox);
  }

  if (now >= registration_deadline_) {
    const std::string problem =
        absl::StrFormat("%s did not connect within %s", Missing(&Rank::registration),
                        HumanDuration(options_.registration_timeout));
    outbox.trouble.push_back(problem);
    AnswerAll(&Rank::registration, absl::DeadlineExceededError(problem), outbox);
  } else if (now >= next_reminder_) {
    next_reminder_ = now + kReminderInterval;
    const std::string reminder =
        absl::StrFormat("waiting for %s to connect", Missing(&Rank::registration));
    if (std::exchange(last_reminder_, reminder) != reminder) outbox.trouble.push_back(reminder);
  }

  if (now >= shutdown_deadline_) {
    const absl::Status error = absl::InternalError(
        absl::StrFormat("%s did not shut down within %s of the first", Missing(&Rank::shutdown),
                        HumanDuration(options_.shutdown_timeout)));
    outbox.trouble.emplace_back(error.message());
    Broadcast(error, outbox);
  }
}

absl::Time Membership::next_deadline() const {
  return std::min({deadlines_.empty() ? absl::InfiniteFuture() : deadlines_.begin()->first,
                   registration_deadline_, next_reminder_, shutdown_deadline_});
}

void Membership::PostponeHeartbeats(absl::Duration by) {
  if (by == absl::ZeroDuration()) return;
  for (Rank& rank : ranks_) SetDeadline(rank, rank.deadline + by);
}

void Membership::Connect(absl::Time now, Rank& rank) {
  rank.lost = false;
  SetState(rank, RankState::kConnected);
  SetDeadline(rank, now + rank.heartbeat_timeout);
}

void Membership::Disconnect(Rank& rank, Outbox& outbox) {
  if (rank.info.state == RankState::kConnected) {
    departures_.push_back({rank.info.rank, absl::StrFormat("rank %d shut down", rank.info.rank)});
  }
  SetState(rank, RankState::kDisconnected);
  Answer(rank, &Rank::poll, absl::CancelledError("this rank has shut down"), outbox);
}

void Membership::Fail(Rank& rank, const absl::Status& error, Outbox& outbox) {
  SetState(rank, RankState::kFailed);
  rank.info.error = error;
  departures_.push_back({rank.info.rank, std::string(error.message())});
  // Once the job has failed, the others follow as a matter of course.
  if (failure_.ok()) outbox.trouble.emplace_back(error.message());
  if (!options_.recoverable) Broadcast(error, outbox);
}

void Membership::Broadcast(const absl::Status& error, Outbox& outbox) {
  if (!failure_.ok()) return;
  failure_ = error;
  AnswerAll(&Rank::poll, error, outbox);
  AnswerAll(&Rank::shutdown,
            absl::InternalError(absl::StrCat("cannot shut down together: ", error.message())),
            outbox);
}

void Membership::SetState(Rank& rank, RankState state) {
  const RankState before = std::exchange(rank.info.state, state);
  if (before == state) return;
  connected_ +=
      (state == RankState::kConnected ? 1 : 0) - (before == RankState::kConnected ? 1 : 0);
  if (state == RankState::kFailed) {
    failed_.insert(rank.info.rank);
  } else {
    failed_.erase(rank.info.rank);
    rank.info.error = absl::OkStatus();
  }
  SetDeadline(rank, absl::InfiniteFuture());
  changed_.insert(rank.info.rank);
  ++version_;
  snapshot_.reset();
}

void Membership::SetDeadline(Rank& rank, absl::Time deadline) {
  deadlines_.erase({std::exchange(rank.deadline, deadline), rank.info.rank});
  if (deadline != absl::InfiniteFuture()) deadlines_.emplace(deadline, rank.info.rank);
}

void Membership::Park(CallId call, Rank& rank, Slot Rank::* slot) {
  rank.*slot = call;
  parked_[call] = {rank.info.rank, slot};
  if (slot == &Rank::registration) ++registering_;
  if (slot == &Rank::shutdown) ++shutting_down_;
  if (auto* tracker = TrackerOf(slot); tracker != nullptr && *tracker)
    (*tracker)->Arrive(rank.info.rank);
}

void Membership::Answer(Rank& rank, Slot Rank::* slot, const absl::Status& status, Outbox& outbox) {
  const Slot call = std::exchange(rank.*slot, std::nullopt);
  if (!call) return;
  parked_.erase(*call);
  outbox.Answer(*call, status);
  if (auto* tracker = TrackerOf(slot); tracker != nullptr && *tracker)
    (*tracker)->Withdraw(rank.info.rank);
  // A wait that nobody is in any more has no deadline.
  if (slot == &Rank::registration && --registering_ == 0) {
    not_registering_.reset();
    registration_deadline_ = next_reminder_ = absl::InfiniteFuture();
  }
  if (slot == &Rank::shutdown) leaving_.erase(rank.info.rank);
  if (slot == &Rank::shutdown && --shutting_down_ == 0) {
    not_shutting_down_.reset();
    shutdown_deadline_ = absl::InfiniteFuture();
  }
}

void Membership::AnswerAll(Slot Rank::* slot, const absl::Status& status, Outbox& outbox) {
  for (Rank& rank : ranks_) Answer(rank, slot, status, outbox);
}

std::string Membership::Missing(Slot Rank::* slot) const {
  return RankSet::All(count()).Describe([&](int id) { return !(ranks_[id].*slot); });
}

Reply Membership::RankList() {
  if (!snapshot_) {
    std::vector<RankInfo> all;
    all.reserve(ranks_.size());
    for (const Rank& rank : ranks_) all.push_back(rank.info);
    snapshot_ = std::make_shared<const std::vector<RankInfo>>(std::move(all));
  }
  return {.number = version_, .ranks = snapshot_};
}

std::vector<Membership::Departure> Membership::Publish(Outbox& outbox) {
  // They have all seen the same version, or they would not be waiting.
  if (!watchers_.empty() && watchers_.begin()->second != version_) {
    for (const auto& [call, seen] : std::exchange(watchers_, {})) outbox.Answer(call, RankList());
  }
  RecordChanges(outbox.record);
  return std::exchange(departures_, {});
}

void Membership::Summarize(Summary& summary) const {
  summary.ranks = count();
  summary.started = started_;
  summary.connected = started_ ? connected_ : registering_;
  summary.failure = failure_;
  for (const int id : failed_) summary.failed.push_back(ReplicaId{id});
  for (const Rank& each : ranks_) {
    if (started_ && each.info.state == RankState::kDisconnected)
      summary.shut_down.push_back(ReplicaId{each.info.rank});
  }
  if (registering_ > 0) {
    summary.waits.push_back(
        absl::StrFormat("waiting for %s to connect", Missing(&Rank::registration)));
  }
  if (shutting_down_ > 0) {
    summary.waits.push_back(
        absl::StrFormat("waiting for %s to shut down", Missing(&Rank::shutdown)));
  }
}

void Membership::Fence(Incarnation incarnation) {
  if (incarnation == Incarnation{} || !replaced_.insert(incarnation).second) return;
  replaced_order_.push_back(incarnation);
  if (replaced_order_.size() > std::max<std::size_t>(4096, 4 * ranks_.size())) {
    replaced_.erase(replaced_order_.front());
    replaced_order_.pop_front();
  }
}

Record::Rank Membership::RecordOf(const Rank& rank) {
  return {rank.info, rank.heartbeat_timeout, rank.generation, rank.stages_begun};
}

void Membership::RecordChanges(Record& record) {
  if (!started_ || (changed_.empty() && recorded_failure_ == failure_)) return;
  recorded_failure_ = failure_;
  record.job = {count(), failure_, phase_};
  for (const int id : std::exchange(changed_, {})) record.ranks.push_back(RecordOf(ranks_[id]));
}

void Membership::Snapshot(Record& record) const {
  record.replaced.assign(replaced_order_.begin(), replaced_order_.end());
  if (!started_) return;
  record.job = {count(), failure_, phase_};
  for (const Rank& each : ranks_) record.ranks.push_back(RecordOf(each));
}

void Membership::Restore(absl::Time now, const Record& record) {
  for (const Incarnation incarnation : record.replaced) Fence(incarnation);
  // With another number of ranks, it is another job.
  if (!record.job || (count() != 0 && count() != record.job->ranks)) return;
  if (count() == 0) Resize(record.job->ranks);
  started_ = true;
  recorded_failure_ = failure_ = record.job->failure;
  phase_ = record.job->phase;
  for (const auto& [info, heartbeat_timeout, generation, stages_begun] : record.ranks) {
    if (!CheckId(info.rank).ok()) continue;
    Rank& each = ranks_[info.rank];
    if (each.info.incarnation != info.incarnation) Fence(each.info.incarnation);
    SetState(each, info.state);
    each.info = info;
    each.heartbeat_timeout = heartbeat_timeout;
    each.generation = generation;
    each.stages_begun = stages_begun;
    generation_ = std::max(generation_, generation);
    if (info.state == RankState::kConnected) Connect(now, each);
  }
  changed_.clear();
}

void Membership::Reset(const absl::Status& why, Outbox& outbox) {
  for (const auto slot : {&Rank::registration, &Rank::poll, &Rank::shutdown}) {
    AnswerAll(slot, why, outbox);
  }
  Membership fresh(options_);
  for (const Rank& each : ranks_) Fence(each.info.incarnation);
  fresh.replaced_ = std::move(replaced_);
  fresh.replaced_order_ = std::move(replaced_order_);
  fresh.watchers_ = std::move(watchers_);
  fresh.version_ = version_ + 1;
  *this = std::move(fresh);
}

}  // namespace muster::store
