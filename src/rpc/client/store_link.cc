#include "rpc/client/store_link.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "rpc/codec/methods.h"

namespace muster {
namespace {

// A caller reads its own answer from the stream, which saves waking two threads. The link's thread
// takes over when an answer, or the next call, is this long in coming.
constexpr absl::Duration kCallersTurn = absl::Milliseconds(5);

// The service's own deadline should pass first, as it ends a barrier for all.
constexpr absl::Duration kHeadStart = absl::Milliseconds(250);
constexpr absl::Duration kTimeToWithdraw = absl::Seconds(2);
constexpr absl::Duration kTimeToDial = absl::Seconds(20);
constexpr absl::Duration kQuietWait = absl::Seconds(5);

// The pauses between attempts must not look like pauses of this process, however short the timeout.
constexpr absl::Duration kShortestDetectorTimeout = absl::Seconds(4);

absl::Status StatusOf(const absl::StatusOr<store::Reply>& reply) {
  return reply.ok() ? reply->status : reply.status();
}

bool BringsBytes(ClientStream::Event event) {
  return event == ClientStream::Event::kMessage || event == ClientStream::Event::kPartial;
}

absl::Status NotConnected() {
  return absl::FailedPreconditionError("the client is not connected; call Connect() first");
}

std::string Describe(const store::MissingRanks& missing) {
  std::vector<ReplicaId> ranks;
  for (const auto& [first, last] : missing.ranges) {
    for (int rank = first; rank <= last; ++rank) ranks.push_back(ReplicaId{rank});
  }
  if (ranks.empty()) return "others";
  const std::int64_t more = missing.count - std::ssize(ranks);
  return more > 0 ? absl::StrCat(HumanRanks(ranks), " and ", more, " more") : HumanRanks(ranks);
}

}  // namespace

StoreLink::StoreLink(CoordinationClient::Options options, const std::vector<HostPort>& addresses)
    : Reconnector(addresses, /*elected=*/addresses.size() > 1 + options.other_addresses.size(),
                  {kSessionMethod, {options.token, options.job_id}, options.compression}),
      options_(std::move(options)),
      heartbeat_timeout_(options_.heartbeat_interval
                             ? *options_.heartbeat_interval * options_.max_missed_heartbeats
                             : options_.heartbeat_timeout),
      detector_(std::max(heartbeat_timeout_, kShortestDetectorTimeout)) {}

absl::Status StoreLink::Connect() {
  std::jthread last_callback;  // Joined without the locks, as it may call the client.
  const std::lock_guard lifecycle(lifecycle_mutex_);
  {
    const std::scoped_lock locks(thread_mutex_, mutex_);
    if (state_.started) return absl::FailedPreconditionError("the client has connected before");
    state_ = {.started = true,
              .caller = {options_.node_id, Incarnation{RandomId()}},
              .last_heard = MonotonicNow()};
    FollowElections(!one_attempt_);  // With a single attempt, there is no time to hear who leads.
    Start();
  }
  // After its one attempt, a client waits for the others as long as the service does.
  const absl::Duration timeout = one_attempt_ ? absl::InfiniteDuration() : options_.init_timeout;
  absl::Status status =
      StatusOf(Ask(store::Register{.ranks = options_.node_count}, Wait{timeout, "to connect"}));
  if (status.ok()) return status;
  Disconnect();
  const std::lock_guard lock(mutex_);
  state_ = {};
  last_callback = std::move(callback_thread_);
  return status;
}

absl::Status StoreLink::Shutdown() {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (!state_.started) return NotConnected();
  if (!shutdown_result_) {
    shutdown_result_ =
        StatusOf(Ask(store::Shutdown{}, Wait{options_.shutdown_timeout, "to shut down"}));
    Disconnect();
  }
  return *shutdown_result_;
}

void StoreLink::Disconnect() {
  const std::lock_guard thread(thread_mutex_);
  Lock lock(mutex_);
  if (!state_.started || std::exchange(state_.disconnected, true)) return;
  state_.ended = true;
  Refuse(absl::FailedPreconditionError("the client has shut down"));
  state_.pending.Leave();
  changed_.notify_all();
  lock.unlock();
  Stop();
}

void StoreLink::Close() {
  Lock lifecycle(lifecycle_mutex_);
  Lock lock(mutex_);
  const bool in_good_standing = state_.started && !state_.disconnected && state_.failure.ok();
  lock.unlock();
  lifecycle.unlock();
  if (in_good_standing && options_.shutdown_on_destruction) {
    const absl::Status status =
        WithContext(Shutdown(), absl::StrCat("rank ", options_.node_id, "'s shutdown"));
    if (!status.ok()) LogWarning(status.message());
  }
  Disconnect();
  if (callback_thread_.joinable()) callback_thread_.join();
}

absl::Status StoreLink::Barrier(const std::string& name, absl::Duration timeout,
                                const std::vector<int>& ranks) {
  const std::string title = "barrier " + Quoted(name);
  std::unique_lock lock(mutex_);
  Rounds& rounds = barriers_[name];
  if (std::exchange(rounds.waiting, true)) {
    return absl::FailedPreconditionError("another thread of this process is at " + title);
  }
  store::Barrier request = {name, rounds.next, timeout, ranks, /*replay=*/true};
  lock.unlock();
  const absl::StatusOr<store::Reply> reply =
      Ask(std::move(request), Wait{timeout, "to reach " + title});
  lock.lock();
  rounds.waiting = false;
  // A call that was withdrawn or turned away has not used its round.
  if (reply.ok() && !absl::IsResourceExhausted(reply->status)) {
    rounds.next = std::min(reply->number, std::numeric_limits<std::int64_t>::max() - 1) + 1;
  }
  return StatusOf(reply);
}

absl::Status StoreLink::health() const {
  const std::lock_guard lock(mutex_);
  return state_.failure;
}

std::optional<SocketAddress> StoreLink::service() const {
  const std::lock_guard lock(mutex_);
  return state_.service;
}

absl::StatusOr<store::Reply> StoreLink::Call(store::Request request,
                                             const std::optional<Wait>& wait) {
  absl::StatusOr<store::Reply> reply = Ask(std::move(request), wait);
  MUSTER_RETURN_IF_ERROR(StatusOf(reply));
  return reply;
}

absl::StatusOr<store::Reply> StoreLink::Ask(store::Request request,
                                            const std::optional<Wait>& wait) {
  Waiter waiter;
  const bool registers = std::holds_alternative<store::Register>(request);
  const bool shuts_down = std::holds_alternative<store::Shutdown>(request);
  Lock lock(mutex_);
  if (!state_.started) return NotConnected();
  MUSTER_RETURN_IF_ERROR(state_.refusal);
  const std::uint64_t id = state_.pending.Post(std::move(request), &waiter);
  if (registers) state_.registration = id;
  if (shuts_down) state_.shutdown = id;

  const absl::Status interrupt = Await(
      lock, waiter, MonotonicNow() + (wait ? wait->timeout + kHeadStart : options_.rpc_timeout));
  if (waiter.outcome) return *std::move(waiter.outcome);
  if (wait && interrupt.ok()) return Withdraw(lock, id, waiter, *wait);
  state_.pending.Abandon(id);
  state_.pending.Release(id);
  return interrupt.ok() ? NoAnswer(options_.rpc_timeout) : interrupt;
}

// Every wait of a caller's for the service is here. An error is an interrupt.
absl::Status StoreLink::Await(Lock& lock, Waiter& waiter, absl::Time deadline) {
  const absl::Time turn_ends = std::min(deadline, MonotonicNow() + kCallersTurn);
  while (!waiter.outcome && !state_.pumping && state_.pending.stream() != nullptr &&
         BringsBytes(Pump(lock, turn_ends, &spin_)) && state_.last_heard < turn_ends) {
  }
  if (state_.watching) state_.pending.stream()->Wake();
  if (state_.pending.has_waiters() && !state_.pumping) changed_.notify_all();
  while (!waiter.outcome && MonotonicNow() < deadline) {
    MUSTER_RETURN_IF_ERROR(WaitInterruptibly(waiter.settled, lock, deadline));
  }
  return absl::OkStatus();
}

// The service answers with who is missing, unless the real answer is already on its way.
absl::StatusOr<store::Reply> StoreLink::Withdraw(Lock& lock, std::uint64_t id, Waiter& waiter,
                                                 const Wait& wait) {
  state_.pending.Abandon(id);
  const absl::Time limit = MonotonicNow() + options_.rpc_timeout;
  for (bool connected = state_.pending.stream() != nullptr; connected && !waiter.outcome;) {
    connected = Await(lock, waiter, std::min(limit, MonotonicNow() + kTimeToWithdraw)).ok() &&
                state_.answer_coming && MonotonicNow() < limit;
  }
  if (!waiter.outcome) {
    state_.pending.Release(id);
    return NoAnswer(wait.timeout);
  }
  absl::StatusOr<store::Reply>& outcome = *waiter.outcome;
  if (!outcome.ok() || !absl::IsCancelled(outcome->status)) return std::move(outcome);
  return absl::DeadlineExceededError(absl::StrCat("gave up after ", HumanDuration(wait.timeout),
                                                  " of waiting for ", Describe(outcome->missing),
                                                  " ", wait.topic));
}

absl::Status StoreLink::NoAnswer(absl::Duration within) const {
  return Named(absl::StatusCode::kDeadlineExceeded,
               absl::StrCat("did not answer within ", HumanDuration(within),
                            state_.outage.ok() ? "" : ": ", state_.outage.message()));
}

Reconnector::Outcome StoreLink::Attempt() {
  const Dialed dialed = Dial();
  Lock lock(mutex_);
  if (state_.ended) return Outcome::kGiveUp;
  absl::Status why = dialed.status;
  if (why.ok() && !Publish(dialed.stream.get())) why = absl::UnavailableError("another leads now");
  if (why.ok()) why = Greet(*dialed.stream, dialed.first_message);
  const absl::Time opened = MonotonicNow();
  if (why.ok()) why = Follow(lock);
  Publish(nullptr);
  NoteOutage(why, dialed.refused);
  if (state_.ended) return Outcome::kGiveUp;
  return MonotonicNow() - opened > kCallersTurn ? Outcome::kServed : Outcome::kFailed;
}

// The service speaks first, so all its addresses can be tried at once.
Dialed StoreLink::Dial() {
  Lock lock(mutex_);
  // No other run of a service that stores nothing knows this job.
  const bool tied = state_.registered && !elected_ && state_.hello_response.identity == 0;
  lock.unlock();
  const absl::StatusOr<std::vector<SocketAddress>> targets =
      tied ? std::vector{*state_.service} : Targets();
  if (!targets.ok()) return {targets.status()};
  return DialFirst(*targets, stream_options_, kTimeToDial, [this] {
    const std::lock_guard checking(mutex_);
    CheckSilence();
    return !state_.ended && IsWanted();
  });
}

absl::Status StoreLink::Greet(ClientStream& stream, const std::string& hello_response) {
  state_.reader = {};
  const auto message = state_.reader.Add(hello_response);
  const auto* response =
      message.ok() && *message ? std::get_if<session::HelloResponse>(&**message) : nullptr;
  if (response == nullptr) return absl::InternalError("it did not begin as a coordinator does");
  if (state_.registered && response->incarnation != state_.hello_response.incarnation) {
    if (state_.hello_response.identity == 0 ||
        response->identity != state_.hello_response.identity) {
      return absl::AbortedError("it was restarted, and has forgotten this job");
    }
    state_.rejoining = true;
  }
  state_.hello_response = *response;
  state_.service = stream.address();
  state_.outage = absl::OkStatus();
  state_.last_heard = MonotonicNow();
  state_.pending.Attach(stream, {state_.caller, ++state_.attempts,
                                 state_.registered && !state_.rejoining, state_.rejoining});
  return absl::OkStatus();
}

// Returns why the stream ended.
absl::Status StoreLink::Follow(Lock& lock) {
  // The service speaks only when spoken to, so there are several beats to a timeout.
  const absl::Duration interval =
      std::max(absl::Milliseconds(1),
               std::min({options_.heartbeat_interval.value_or(heartbeat_timeout_),
                         heartbeat_timeout_ / 4, state_.hello_response.heartbeat_timeout / 5}));
  absl::Time next_beat = MonotonicNow() + interval;
  while (true) {
    const absl::Time now = MonotonicNow();
    detector_.NoteRunning(now);
    if (now >= next_beat) {
      state_.pending.Heartbeat();
      next_beat = now + interval;
    }
    if (state_.pumping ||
        (now < state_.callers_turn_until && !state_.pending.has_waiters() && !state_.ended)) {
      WaitUntil(changed_, lock, std::min(next_beat, now + kCallersTurn));
      continue;
    }
    const ClientStream::Event event = Pump(lock, absl::InfinitePast());
    if (event == ClientStream::Event::kEnded) break;
    if (event != ClientStream::Event::kNone) continue;
    CheckSilence();
    // It leaves the stream free while it waits, so that the next caller reads its own answer too.
    ClientStream& stream = *state_.pending.stream();
    state_.watching = true;
    lock.unlock();
    stream.AwaitWork(next_beat);
    lock.lock();
    state_.watching = false;
  }
  absl::Status why = state_.pending.stream()->status();
  state_.pending.Detach();
  state_.answer_coming = false;
  return why;
}

void StoreLink::NoteOutage(const absl::Status& why, bool refused) {
  const absl::Time now = MonotonicNow();
  state_.outage = why;
  // One that stores its state may be back, for as long as it may be silent.
  state_.refused_since = refused && state_.hello_response.identity == 0
                             ? std::min(state_.refused_since, now)
                             : absl::InfiniteFuture();
  if (!IsOutage(why)) {
    End(Named(why.code(), absl::StrCat("cannot be used: ", why.message())));
  } else if (state_.registered ? now - state_.refused_since >= session::kTimeToReconnect
                               : one_attempt_) {
    End(Named(
        absl::StatusCode::kUnavailable,
        absl::StrCat(state_.registered ? "is gone: " : "cannot be reached: ", why.message())));
  } else if (!state_.registered && now - state_.last_heard > kQuietWait &&
             !std::exchange(state_.said_waiting, true)) {
    LogInfo(Named(why.code(), absl::StrCat("does not answer yet: ", why.message())).message());
  }
  CheckSilence();
}

void StoreLink::CheckSilence() {
  const absl::Time now = MonotonicNow();
  detector_.NoteRunning(now);
  // Until the rank has registered, the call's own deadline bounds the wait, if it has one.
  const bool watched = state_.registered || (one_attempt_ && state_.service);
  if (!watched || now - detector_.SilentSince(state_.last_heard) < heartbeat_timeout_) return;
  Fail(Named(absl::StatusCode::kUnavailable,
             absl::StrCat("has been silent for ", HumanDuration(heartbeat_timeout_),
                          state_.outage.ok() ? "" : ": ", state_.outage.message())));
}

ClientStream::Event StoreLink::Pump(Lock& lock, absl::Time deadline, SpinWait* spin) {
  ClientStream& stream = *state_.pending.stream();
  state_.pumping = true;
  lock.unlock();
  const ClientStream::Event event = stream.Next(deadline, spin);
  absl::StatusOr<std::optional<session::ServiceMessage>> message =
      event == ClientStream::Event::kMessage ? state_.reader.Add(stream.TakeMessage())
                                             : std::nullopt;
  lock.lock();
  state_.pumping = false;
  if (!BringsBytes(event)) return event;

  state_.last_heard = MonotonicNow();
  state_.answer_coming = message.ok() && !*message;
  if (state_.answer_coming) return event;
  if (!message.ok()) {
    End(Named(absl::StatusCode::kInternal, "sent a malformed message"));
    stream.Cancel();
  } else if (auto* answer = std::get_if<session::Answer>(&**message)) {
    Receive(std::move(*answer));
  } else if (std::holds_alternative<session::Closing>(**message)) {
    if (state_.registered) End(Named(absl::StatusCode::kUnavailable, "has shut down"));
    stream.CloseGently();
  }
  return event;
}

void StoreLink::Receive(session::Answer answer) {
  const std::uint64_t id = answer.id;
  const absl::Status status = answer.reply.status;
  state_.rejoining = false;
  if (id != session::kHeartbeatId && state_.pending.Settle(std::move(answer))) {
    state_.callers_turn_until = state_.last_heard + kCallersTurn;
  }
  if (id == 0) return;
  if (id == session::kHeartbeatId || id == state_.poll) {
    if (!status.ok() && !absl::IsCancelled(status)) Fail(status);
  } else if (id == state_.registration && status.ok()) {
    state_.registered = true;
    FollowElections(true);
    if (options_.poll_for_errors) state_.poll = state_.pending.Post(store::PollForError{}, nullptr);
  } else if (id == state_.shutdown && status.ok()) {
    state_.ended = true;  // The service may now go away, and that is no failure.
  }
}

// The link keeps beating, so that the service does not take this rank for a second failure.
void StoreLink::Fail(const absl::Status& error) {
  if (state_.ended || !state_.failure.ok()) return;
  if (state_.registered) state_.failure = error;
  if (state_.registered && options_.on_failure) {
    callback_thread_ = std::jthread(options_.on_failure, error);
  } else {
    Refuse(error);
  }
}

void StoreLink::Refuse(const absl::Status& error) {
  state_.refusal.Update(error);
  state_.pending.Refuse(state_.refusal);
}

void StoreLink::End(const absl::Status& error) {
  if (state_.ended) return;
  Fail(error);
  Refuse(error);
  state_.ended = true;
  if (state_.pending.stream() != nullptr) state_.pending.stream()->Cancel();
}

absl::Status StoreLink::Named(absl::StatusCode code, absl::string_view problem) const {
  std::string address =
      (state_.registered ? state_.service->host_port() : addresses_.front()).ToString();
  if (elected_) address = JoinAddresses(addresses_);
  return {code, absl::StrCat(options_.service_name, " at ", Printable(address), " ", problem)};
}

}  // namespace muster
