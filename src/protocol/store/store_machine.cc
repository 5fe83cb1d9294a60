#include "protocol/store/store_machine.h"

#include <algorithm>
#include <type_traits>
#include <utility>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"

namespace muster::coordination {
namespace {

// While heartbeats are due the machine wakes this often, so that it can tell a pause of its own.
constexpr absl::Duration kPulse = absl::Milliseconds(250);

template <typename T, typename... Kinds>
constexpr bool kIsOneOf = (std::is_same_v<T, Kinds> || ...);

}  // namespace

absl::Status Options::Validate() const {
  if (nodes < 0 || nodes > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the number of nodes is %d; it must be from 1 to %d", nodes, kMaxRanks));
  }
  if (registration_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the registration timeout must be above zero");
  }
  if (shutdown_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the shutdown timeout must be above zero");
  }
  return absl::OkStatus();
}

absl::StatusOr<CoordinationMachine> CoordinationMachine::Create(const Options& options) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  return CoordinationMachine(options);
}

CoordinationMachine::CoordinationMachine(const Options& options)
    : membership_(options),
      store_(options.max_store_bytes),
      barriers_(options.recoverable),
      recoverable_(options.recoverable) {}

Outbox CoordinationMachine::Call(absl::Time now, CallId call, const Caller& caller, Request request,
                                 const Ticket& ticket) {
  ForgiveOwnPause(now);
  ++pending_;
  Outbox outbox;
  if (deserted_) NoteCaller(caller, request, outbox);
  const bool may_block = recoverable_ && IsOneOf<Get, LiveNodes>(request);
  Dispatch(now, call, caller, std::move(request), ticket, outbox);
  if (may_block && outbox.replies.empty()) barriers_.NoteBlocked(call, caller.node);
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
void CoordinationMachine::NoteCaller(const Caller& caller, const Request& request, Outbox& outbox) {
  const bool has_place = caller.node >= 0 && caller.node < membership_.count();
  if (has_place && membership_.node(caller.node).incarnation == caller.incarnation) {
    deserted_ = false;
    return;
  }
  const auto* registration = std::get_if<Register>(&request);
  if (registration == nullptr || recoverable_ || !membership_.CheckNotReplaced(caller).ok()) return;
  // XLA's clients expect an empty store.
  if (membership_.connected() == 0 || (has_place && registration->proves_death)) {
    ForgetJob(/*keys_too=*/registration->proves_death, outbox);
  }
}

void CoordinationMachine::ForgetJob(bool keys_too, Outbox& outbox) {
  const absl::Status why = absl::AbortedError("the job has been started again");
  barriers_.Reset(why, outbox);
  live_queries_.Reset(why, outbox);
  membership_.Reset(why, outbox);
  receipts_ = {};
  deserted_ = false;
  outbox.record.afresh = true;
  if (keys_too) store_.Apply(Delete{}, outbox);
}

Outbox CoordinationMachine::Reset(absl::Time now) {
  Outbox outbox;
  ForgetJob(/*keys_too=*/true, outbox);
  return Settle(now, std::move(outbox));
}

void CoordinationMachine::Restore(absl::Time now, const Record& record) {
  if (Outbox unsent; record.afresh) ForgetJob(/*keys_too=*/false, unsent);
  membership_.Restore(now, record);
  store_.Restore(record);
  for (const Record::Receipt& receipt : record.receipts) receipts_.Add(receipt);
  if (!membership_.started()) return;
  barriers_.Restore(record, membership_.count());
  deserted_ = true;
}

std::vector<Record> CoordinationMachine::Snapshot() const {
  std::vector<Record> records(1);
  membership_.Snapshot(records.front());
  barriers_.Snapshot(records.front());
  receipts_.Snapshot(records.front());
  store_.Snapshot(records);
  return records;
}

template <typename Kind>
Reply CoordinationMachine::Write(const Caller& caller, const Ticket& ticket, const Kind& write,
                                 Outbox& outbox) {
  Reply reply = store_.Apply(write, outbox);
  // One that changed nothing may as well be tried again.
  if (ticket.number != 0 && !outbox.record.empty() && membership_.CheckConnected(caller).ok()) {
    receipts_.Add(
        outbox.record.receipts.emplace_back(Record::Receipt{caller, ticket, reply.number}));
  }
  return reply;
}

void CoordinationMachine::Dispatch(absl::Time now, CallId call, const Caller& caller,
                                   Request request, const Ticket& ticket, Outbox& outbox) {
  if (std::optional<Reply> earlier = receipts_.Find(caller, ticket, request)) {
    return outbox.Answer(call, *std::move(earlier));
  }
  absl::Status error;
  if (!std::holds_alternative<Register>(request)) error = membership_.CheckNotReplaced(caller);
  if (IsOneOf<Barrier, CancelBarrier, LiveNodes>(request)) {
    error.Update(membership_.CheckConnected(caller));
  }
  // Survivors may have taken over the keys of a node that was only stopped.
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
          outbox.Answer(call, Write(caller, ticket, content, outbox));
        } else if constexpr (kIsOneOf<Kind, List>) {
          outbox.Answer(call, store_.Apply(content, outbox));
        } else if constexpr (kIsOneOf<Kind, Get>) {
          store_.Await(now, call, std::move(content), outbox);
        } else if constexpr (kIsOneOf<Kind, Barrier>) {
          barriers_.Arrive(now, call, caller.node, content, membership_, outbox);
        } else if constexpr (kIsOneOf<Kind, CancelBarrier>) {
          outbox.Answer(call, barriers_.Cancel(caller.node, content, outbox));
        } else if constexpr (kIsOneOf<Kind, LiveNodes>) {
          if (ticket.number != 0) ticketed_[call] = {caller, ticket};
          live_queries_.Ask(call, caller.node, std::move(content), membership_, outbox);
        } else {
          membership_.Apply(now, call, caller, content, outbox);
        }
      },
      request);
}

Outbox CoordinationMachine::Lost(absl::Time now, const Caller& caller, absl::Duration grace) {
  ForgiveOwnPause(now);
  membership_.Lost(now, caller, grace);
  return Settle(now, {});
}

Outbox CoordinationMachine::NotePhase(absl::Time now, int first, int ranks, Phase phase) {
  ForgiveOwnPause(now);
  membership_.NotePhase(first, ranks, phase);
  return Settle(now, {});
}

Outbox CoordinationMachine::Tick(absl::Time now) {
  ForgiveOwnPause(now);
  return Settle(now, {});
}

bool CoordinationMachine::Abandon(CallId call) {
  barriers_.NoteUnblocked(call);
  const bool found = store_.Abandon(call) || barriers_.Abandon(call) ||
                     live_queries_.Abandon(call) || membership_.Abandon(call);
  ticketed_.erase(call);
  pending_ -= found ? 1 : 0;
  return found;
}

std::optional<MissingNodes> CoordinationMachine::Withdraw(CallId call) {
  std::optional<MissingNodes> missing = barriers_.MissingFrom(call);
  if (!missing) missing = live_queries_.MissingFrom(call, membership_);
  if (!missing) missing = membership_.MissingFrom(call);
  if (!Abandon(call)) return std::nullopt;
  return missing.value_or(MissingNodes{});
}

void CoordinationMachine::ForgiveOwnPause(absl::Time now) {
  if (now - wake_at_ > kPulse) membership_.PostponeHeartbeats(now - wake_at_ + kPulse);
}

Outbox CoordinationMachine::Settle(absl::Time now, Outbox outbox) {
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
  if (!ticketed_.empty()) RecordAnswers(outbox);

  absl::Time members_due = membership_.next_deadline();
  if (members_due != absl::InfiniteFuture()) members_due = std::min(members_due, now + kPulse);
  wake_at_ = std::min({members_due, barriers_.next_deadline(), store_.next_deadline()});
  pending_ -= outbox.replies.size();
  return outbox;
}

// A node that asked again would wait for the others, which have had their answer and gone on.
void CoordinationMachine::RecordAnswers(Outbox& outbox) {
  for (const auto& [call, reply] : outbox.replies) {
    auto receipt = ticketed_.extract(call);
    if (!receipt || !reply.nodes) continue;
    receipt.mapped().nodes = reply.nodes;
    receipts_.Add(outbox.record.receipts.emplace_back(std::move(receipt.mapped())));
  }
}

Summary CoordinationMachine::summary() const {
  Summary summary = {
      .keys = store_.keys(), .store_bytes = store_.bytes(), .pending_calls = pending_};
  membership_.Summarize(summary);
  barriers_.Summarize(summary);
  live_queries_.Summarize(membership_, summary);
  return summary;
}

}  // namespace muster::coordination
