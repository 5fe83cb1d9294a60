#include "protocol/store/store_machine.h"

#include <algorithm>
#include <type_traits>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"

namespace muster::store {
namespace {

template <typename T, typename... Kinds>
constexpr bool kIsOneOf = (std::is_same_v<T, Kinds> || ...);

}  // namespace

absl::Status Options::Validate() const {
  if (ranks != 0) MUSTER_RETURN_IF_ERROR(CheckRange("the number of ranks", ranks, 1, kMaxRanks));
  return CheckTimeouts({{"the registration timeout", registration_timeout},
                        {"the shutdown timeout", shutdown_timeout}});
}

absl::StatusOr<StoreMachine> StoreMachine::Create(const Options& options) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  return StoreMachine(options);
}

StoreMachine::StoreMachine(const Options& options)
    : membership_(options),
      store_(options.max_store_bytes),
      barriers_(options.recoverable),
      recoverable_(options.recoverable) {}

Outbox StoreMachine::Call(absl::Time now, CallId call, const Caller& caller, Request request,
                          const RequestId& request_id) {
  membership_.PostponeHeartbeats(detector_.NoteRunning(now));
  ++pending_;
  Outbox outbox;
  if (awaits_return_) NoteCaller(caller, request, outbox);
  const bool may_block = recoverable_ && IsOneOf<Get, LiveRanks>(request);
  Dispatch(now, call, caller, std::move(request), request_id, outbox);
  if (may_block && outbox.replies.empty()) barriers_.NoteBlocked(call, caller.rank);
  // The limit is on waiting, so that the call that would end the waits still gets through.
  if (pending_ - outbox.replies.size() > kMaxPendingCalls && Abandon(call)) {
    ++pending_;
    outbox.Answer(call, absl::ResourceExhaustedError(absl::StrFormat(
                            "the limit of %d waiting calls is reached", kMaxPendingCalls)));
  }
  return Settle(now, std::move(outbox));
}

// A job that is not recoverable makes way for a new one once its restored processes have gone.
// Until then a newcomer is refused, as it would have been before the restart.
void StoreMachine::NoteCaller(const Caller& caller, const Request& request, Outbox& outbox) {
  const bool has_place = caller.rank >= 0 && caller.rank < membership_.count();
  if (has_place && membership_.rank(caller.rank).incarnation == caller.incarnation) {
    awaits_return_ = false;
    return;
  }
  const auto* registration = std::get_if<Register>(&request);
  if (registration == nullptr || recoverable_ || !membership_.CheckNotReplaced(caller).ok()) return;
  // XLA's clients expect an empty store.
  if (membership_.connected() == 0 || (has_place && registration->proves_death)) {
    ForgetJob(/*keys_too=*/registration->proves_death, outbox);
  }
}

void StoreMachine::ForgetJob(bool keys_too, Outbox& outbox) {
  const absl::Status why = absl::AbortedError("the job has been started again");
  barriers_.Reset(why, outbox);
  live_queries_.Reset(why, outbox);
  membership_.Reset(why, outbox);
  dedup_ = {};
  awaits_return_ = false;
  outbox.record.afresh = true;
  if (keys_too) store_.Apply(Delete{}, outbox);
}

Outbox StoreMachine::Reset(absl::Time now) {
  Outbox outbox;
  ForgetJob(/*keys_too=*/true, outbox);
  return Settle(now, std::move(outbox));
}

void StoreMachine::Restore(absl::Time now, const Record& record) {
  if (Outbox unsent; record.afresh) ForgetJob(/*keys_too=*/false, unsent);
  membership_.Restore(now, record);
  store_.Restore(record);
  for (const Record::Receipt& receipt : record.receipts) dedup_.Add(receipt);
  if (!membership_.started()) return;
  barriers_.Restore(record, membership_.count());
  awaits_return_ = true;
}

std::vector<Record> StoreMachine::Snapshot() const {
  std::vector<Record> records(1);
  membership_.Snapshot(records.front());
  barriers_.Snapshot(records.front());
  dedup_.Snapshot(records.front());
  store_.Snapshot(records);
  return records;
}

template <typename Kind>
Reply StoreMachine::Write(const Caller& caller, const RequestId& request_id, const Kind& write,
                          Outbox& outbox) {
  Reply reply = store_.Apply(write, outbox);
  // One that changed nothing may as well be tried again.
  if (request_id.number != 0 && !outbox.record.empty() && membership_.CheckConnected(caller).ok()) {
    dedup_.Add(
        outbox.record.receipts.emplace_back(Record::Receipt{caller, request_id, reply.number}));
  }
  return reply;
}

void StoreMachine::Dispatch(absl::Time now, CallId call, const Caller& caller, Request request,
                            const RequestId& request_id, Outbox& outbox) {
  if (std::optional<Reply> earlier = dedup_.Find(caller, request_id, request)) {
    return outbox.Answer(call, *std::move(earlier));
  }
  absl::Status error;
  if (!std::holds_alternative<Register>(request)) error = membership_.CheckNotReplaced(caller);
  if (IsOneOf<Barrier, CancelBarrier, LiveRanks>(request)) {
    error.Update(membership_.CheckConnected(caller));
  }
  // Survivors may have taken over the keys of a rank that was only stopped.
  if (IsWrite(request)) {
    error.Update(membership_.CheckNotFailed(caller));
  }
  if (!error.ok()) {
    const auto* barrier = std::get_if<Barrier>(&request);
    return outbox.Answer(
        call,
        Reply{error, barrier != nullptr ? std::max<std::int64_t>(barrier->counter, 0) - 1 : 0});
  }

  std::visit(
      [&]<typename Kind>(Kind& content) {
        if constexpr (kIsOneOf<Kind, Set, Add, CompareAndSet, Delete>) {
          outbox.Answer(call, Write(caller, request_id, content, outbox));
        } else if constexpr (kIsOneOf<Kind, List>) {
          outbox.Answer(call, store_.Apply(content, outbox));
        } else if constexpr (kIsOneOf<Kind, Get>) {
          store_.Await(now, call, std::move(content), outbox);
        } else if constexpr (kIsOneOf<Kind, Barrier>) {
          barriers_.Arrive(now, call, caller.rank, content, membership_, outbox);
        } else if constexpr (kIsOneOf<Kind, CancelBarrier>) {
          outbox.Answer(call, barriers_.Cancel(caller.rank, content, outbox));
        } else if constexpr (kIsOneOf<Kind, LiveRanks>) {
          if (request_id.number != 0) with_request_id_[call] = {caller, request_id};
          live_queries_.Ask(call, caller.rank, std::move(content), membership_, outbox);
        } else {
          membership_.Apply(now, call, caller, content, outbox);
        }
      },
      request);
}

Outbox StoreMachine::Lost(absl::Time now, const Caller& caller, absl::Duration grace) {
  membership_.PostponeHeartbeats(detector_.NoteRunning(now));
  membership_.Lost(now, caller, grace);
  return Settle(now, {});
}

Outbox StoreMachine::NotePhase(absl::Time now, int first, int size, Phase phase) {
  membership_.PostponeHeartbeats(detector_.NoteRunning(now));
  membership_.NotePhase(first, size, phase);
  return Settle(now, {});
}

Outbox StoreMachine::Tick(absl::Time now) {
  membership_.PostponeHeartbeats(detector_.NoteRunning(now));
  return Settle(now, {});
}

bool StoreMachine::Abandon(CallId call) {
  barriers_.NoteUnblocked(call);
  const bool found = store_.Abandon(call) || barriers_.Abandon(call) ||
                     live_queries_.Abandon(call) || membership_.Abandon(call);
  with_request_id_.erase(call);
  pending_ -= found ? 1 : 0;
  return found;
}

std::optional<MissingRanks> StoreMachine::Withdraw(CallId call) {
  std::optional<MissingRanks> missing = barriers_.MissingFrom(call);
  if (!missing) missing = live_queries_.MissingFrom(call, membership_);
  if (!missing) missing = membership_.MissingFrom(call);
  if (!Abandon(call)) return std::nullopt;
  return missing.value_or(MissingRanks{});
}

Outbox StoreMachine::Settle(absl::Time now, Outbox outbox) {
  membership_.Expire(now, outbox);
  for (const Membership::Departure& departure : membership_.Publish(outbox)) {
    barriers_.OnDeparture(departure, outbox);
    live_queries_.OnDeparture(departure, outbox);
  }
  if (std::exchange(reviewed_version_, membership_.version()) != membership_.version()) {
    live_queries_.Review(membership_, outbox);
  }
  barriers_.Expire(now, outbox);
  store_.Expire(now, outbox);
  for (const auto& [call, reply] : outbox.replies) barriers_.NoteUnblocked(call);
  barriers_.ReviewHeld(now, membership_, outbox);
  if (!with_request_id_.empty()) RecordAnswers(outbox);

  absl::Time members_due = membership_.next_deadline();
  if (members_due != absl::InfiniteFuture())
    members_due = std::min(members_due, now + detector_.check_interval());
  wake_at_ = std::min({members_due, barriers_.next_deadline(), store_.next_deadline()});
  pending_ -= outbox.replies.size();
  return outbox;
}

// A rank that asked again would wait for the others, which have had their answer and gone on.
void StoreMachine::RecordAnswers(Outbox& outbox) {
  for (const auto& [call, reply] : outbox.replies) {
    auto receipt = with_request_id_.extract(call);
    if (!receipt || !reply.ranks) continue;
    receipt.mapped().ranks = reply.ranks;
    dedup_.Add(outbox.record.receipts.emplace_back(std::move(receipt.mapped())));
  }
}

Summary StoreMachine::summary() const {
  Summary summary = {
      .keys = store_.keys(), .store_bytes = store_.bytes(), .pending_calls = pending_};
  membership_.Summarize(summary);
  barriers_.Summarize(summary);
  live_queries_.Summarize(membership_, summary);
  return summary;
}

}  // namespace muster::store
