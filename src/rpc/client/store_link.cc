#include "rpc/client/store_link.h"

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "rpc/grpc/channel.h"

namespace muster {
namespace {

// A caller reads its own answer from the stream, which saves waking two threads. The link's thread
// takes over when an answer, or the next call, is this long in coming.
constexpr absl::Duration kCallersTurn = absl::Milliseconds(5);

// The service's own deadline should pass first, as it ends a barrier for all.
constexpr absl::Duration kHeadStart = absl::Milliseconds(250);
constexpr absl::Duration kTimeToWithdraw = absl::Seconds(2);
constexpr absl::Duration kTimeToDial = absl::Seconds(20);
constexpr absl::Duration kTimeToHangUp = absl::Seconds(1);
constexpr absl::Duration kQuietWait = absl::Seconds(5);

// The link's thread wakes this often, so that it can tell a pause of its own process.
constexpr absl::Duration kHeartbeat = absl::Seconds(1);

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

StoreLink::StoreLink(Options options)
    : options_(std::move(options)),
      caller_{options_.rank, Incarnation{RandomId()}},
      last_heard_(MonotonicNow()),
      last_checked_(last_heard_) {
  if (options_.elected)
    watch_.emplace(options_.addresses, options_.stream.token, [this] { OnElected(); });
  thread_ = std::thread([this] { Run(); });
}

StoreLink::~StoreLink() {
  Close();
  AwaitCallback();
}

void StoreLink::Close() {
  std::call_once(closed_, [this] {
    Lock lock(mutex_);
    ended_ = true;
    Refuse(absl::FailedPreconditionError("the client has shut down"));
    changed_.notify_all();
    if (pending_.stream() != nullptr) {
      pending_.Leave();
      pending_.stream()->CloseGently();
      changed_.wait_for(lock, absl::ToChronoMilliseconds(kTimeToHangUp),
                        [&] { return pending_.stream() == nullptr; });
      if (pending_.stream() != nullptr) pending_.stream()->Cancel();
    }
    lock.unlock();
    thread_.join();
    watch_.reset();
  });
}

void StoreLink::AwaitCallback() {
  if (callback_thread_.joinable()) callback_thread_.join();
}

absl::Status StoreLink::health() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::optional<SocketAddress> StoreLink::service() const {
  const std::lock_guard lock(mutex_);
  return service_;
}

absl::StatusOr<store::Reply> StoreLink::Call(store::Request request,
                                             const std::optional<Wait>& wait) {
  Waiter waiter;
  const bool registers = std::holds_alternative<store::Register>(request);
  const bool shuts_down = std::holds_alternative<store::Shutdown>(request);
  Lock lock(mutex_);
  MUSTER_RETURN_IF_ERROR(refusal_);
  const std::uint64_t id = pending_.Post(std::move(request), &waiter);
  if (registers) registration_ = id;
  if (shuts_down) shutdown_ = id;

  const absl::Status interrupt = Await(
      lock, waiter, MonotonicNow() + (wait ? wait->timeout + kHeadStart : options_.rpc_timeout));
  if (waiter.outcome) return *std::move(waiter.outcome);
  if (wait && interrupt.ok()) return Withdraw(lock, id, waiter, *wait);
  pending_.Abandon(id);
  pending_.Release(id);
  return interrupt.ok() ? NoAnswer(options_.rpc_timeout) : interrupt;
}

// Every wait of a caller's for the service is here. An error is an interrupt.
absl::Status StoreLink::Await(Lock& lock, Waiter& waiter, absl::Time deadline) {
  const absl::Time turn_ends = std::min(deadline, MonotonicNow() + kCallersTurn);
  while (!waiter.outcome && !pumping_ && pending_.stream() != nullptr &&
         Pump(lock, turn_ends) == ClientStream::Event::kMessage && MonotonicNow() < turn_ends) {
  }
  if (pending_.has_waiters() && !pumping_) changed_.notify_all();
  while (!waiter.outcome && MonotonicNow() < deadline) {
    MUSTER_RETURN_IF_ERROR(WaitInterruptibly(waiter.settled, lock, deadline));
  }
  return absl::OkStatus();
}

// The service answers with who is missing, unless the real answer is already on its way.
absl::StatusOr<store::Reply> StoreLink::Withdraw(Lock& lock, std::uint64_t id, Waiter& waiter,
                                                 const Wait& wait) {
  pending_.Abandon(id);
  const absl::Time limit = MonotonicNow() + options_.rpc_timeout;
  for (bool connected = pending_.stream() != nullptr; connected && !waiter.outcome;) {
    connected = Await(lock, waiter, std::min(limit, MonotonicNow() + kTimeToWithdraw)).ok() &&
                bulk_coming_ && MonotonicNow() < limit;
  }
  if (!waiter.outcome) {
    pending_.Release(id);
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
                            outage_.ok() ? "" : ": ", outage_.message()));
}

void StoreLink::Run() {
  RetryPause pause;
  while (true) {
    const Dialed dialed = Dial();
    Lock lock(mutex_);
    if (ended_) return;
    absl::Status why = dialed.status;
    if (why.ok() && leader_changed_ && registered_)
      why = absl::UnavailableError("another leads now");
    if (why.ok()) why = Greet(*dialed.stream, dialed.first_message);
    if (why.ok()) {
      const absl::Time opened = MonotonicNow();
      why = Follow(lock);
      if (MonotonicNow() - opened > kCallersTurn) pause.Reset();
    }
    NoteOutage(why, dialed.refused);
    changed_.notify_all();
    if (!changed_.wait_for(lock, absl::ToChronoMicroseconds(pause.Next()),
                           [&] { return ended_ || leader_changed_; }) &&
        watch_) {
      watch_->Doubt();
    }
    if (ended_) return;
    if (std::exchange(leader_changed_, false)) pause.Reset();
  }
}

void StoreLink::OnElected() {
  const std::lock_guard lock(mutex_);
  if (!registered_ && options_.one_attempt) return;
  leader_changed_ = true;
  if (pending_.stream() != nullptr) pending_.stream()->Cancel();
  changed_.notify_all();
}

absl::StatusOr<std::vector<SocketAddress>> StoreLink::Targets() {
  Lock lock(mutex_);
  // With a single attempt, there is no time to wait for the watch.
  if (watch_ && (registered_ || !options_.one_attempt)) {
    MUSTER_ASSIGN_OR_RETURN(const SocketAddress leader, watch_->leader());
    return std::vector{leader};
  }
  if (registered_ && hello_response_.identity == 0) return std::vector{*service_};
  lock.unlock();
  // Each time, since a name may not exist yet, or may have moved.
  std::vector<SocketAddress> addresses;
  absl::Status unresolved;
  for (const HostPort& name : options_.addresses) {
    const absl::StatusOr<std::vector<SocketAddress>> found = Resolve(name);
    if (found.ok()) addresses.insert(addresses.end(), found->begin(), found->end());
    unresolved.Update(found.status());
  }
  if (addresses.empty()) return absl::UnavailableError(unresolved.message());
  return addresses;
}

Dialed StoreLink::Dial() {
  const absl::StatusOr<std::vector<SocketAddress>> addresses = Targets();
  if (!addresses.ok()) return {addresses.status()};
  return DialFirst(*addresses, options_.stream, kTimeToDial, [this] {
    const std::lock_guard lock(mutex_);
    CheckSilence();
    return !ended_ && !leader_changed_;
  });
}

absl::Status StoreLink::Greet(ClientStream& stream, const std::string& hello_response) {
  const absl::StatusOr<session::ServiceMessage> message =
      session::DecodeServiceMessage(hello_response);
  const auto* response = message.ok() ? std::get_if<session::HelloResponse>(&*message) : nullptr;
  if (response == nullptr) return absl::InternalError("it did not begin as a coordinator does");
  if (registered_ && response->incarnation != hello_response_.incarnation) {
    if (hello_response_.identity == 0 || response->identity != hello_response_.identity) {
      return absl::AbortedError("it was restarted, and has forgotten this job");
    }
    rejoining_ = true;
  }
  hello_response_ = *response;
  service_ = stream.address();
  outage_ = absl::OkStatus();
  last_heard_ = last_checked_ = MonotonicNow();
  pending_.Attach(stream, {caller_, ++attempts_, registered_ && !rejoining_, rejoining_});
  return absl::OkStatus();
}

// Returns why the stream ended.
absl::Status StoreLink::Follow(Lock& lock) {
  const absl::Duration interval =
      std::max(absl::Milliseconds(1),
               std::min(options_.heartbeat_interval, hello_response_.heartbeat_timeout / 5));
  absl::Time next_beat = MonotonicNow() + interval;
  while (true) {
    const absl::Time now = MonotonicNow();
    if (now >= next_beat) {
      pending_.Heartbeat();
      next_beat = now + interval;
    }
    const absl::Time due = std::min(next_beat, now + kHeartbeat);
    if (pumping_ || (now < callers_turn_until_ && !pending_.has_waiters() && !ended_)) {
      WaitUntil(changed_, lock, std::min(due, now + kCallersTurn));
      continue;
    }
    const ClientStream::Event event = Pump(lock, due);
    if (event == ClientStream::Event::kEnded) break;
    if (event == ClientStream::Event::kNone) CheckSilence();
  }
  absl::Status why = pending_.stream()->status();
  pending_.Detach();
  bulk_coming_ = false;
  return why;
}

void StoreLink::NoteOutage(const absl::Status& why, bool refused) {
  const absl::Time now = MonotonicNow();
  outage_ = why;
  // One that stores its state may be back, for as long as it may be silent.
  refused_since_ = refused && hello_response_.identity == 0 ? std::min(refused_since_, now)
                                                            : absl::InfiniteFuture();
  // A reset may show as any of these.
  const bool passing = absl::IsUnavailable(why) || absl::IsCancelled(why) || absl::IsUnknown(why);
  if (!passing) {
    End(Named(why.code(), absl::StrCat("cannot be used: ", why.message())));
  } else if (registered_ ? now - refused_since_ >= session::kTimeToReconnect
                         : options_.one_attempt) {
    End(Named(absl::StatusCode::kUnavailable,
              absl::StrCat(registered_ ? "is gone: " : "cannot be reached: ", why.message())));
  } else if (!registered_ && now - last_heard_ > kQuietWait &&
             !std::exchange(said_waiting_, true)) {
    LogInfo(Named(why.code(), absl::StrCat("does not answer yet: ", why.message())).message());
  }
  CheckSilence();
}

void StoreLink::CheckSilence() {
  const absl::Time now = MonotonicNow();
  // Time in which this process did not run is not held against the service.
  if (now - std::max(last_heard_, std::exchange(last_checked_, now)) > 2 * kHeartbeat)
    last_heard_ = now;
  const absl::Duration limit = bulk_coming_
                                   ? std::max(options_.heartbeat_timeout, options_.rpc_timeout)
                                   : options_.heartbeat_timeout;
  // Until the rank has registered, the call's own deadline bounds the wait, if it has one.
  const bool watched = registered_ || (options_.one_attempt && service_);
  if (!watched || now - last_heard_ < limit) return;
  Fail(Named(absl::StatusCode::kUnavailable,
             absl::StrCat("has been silent for ", HumanDuration(limit), outage_.ok() ? "" : ": ",
                          outage_.message())));
}

ClientStream::Event StoreLink::Pump(Lock& lock, absl::Time deadline) {
  ClientStream& stream = *pending_.stream();
  pumping_ = true;
  lock.unlock();
  const ClientStream::Event event = stream.Next(deadline);
  absl::StatusOr<session::ServiceMessage> message;
  if (event == ClientStream::Event::kMessage) {
    message = session::DecodeServiceMessage(stream.TakeMessage());
  }
  lock.lock();
  pumping_ = false;
  if (event != ClientStream::Event::kMessage) return event;

  last_heard_ = MonotonicNow();
  bulk_coming_ = message.ok() && std::holds_alternative<session::Bulk>(*message);
  if (!message.ok()) {
    End(Named(absl::StatusCode::kInternal, "sent a malformed message"));
  } else if (auto* answer = std::get_if<session::Answer>(&*message)) {
    Receive(std::move(*answer));
  } else if (std::holds_alternative<session::Closing>(*message)) {
    if (registered_) End(Named(absl::StatusCode::kUnavailable, "has shut down"));
    stream.CloseGently();
  }
  return event;
}

void StoreLink::Receive(session::Answer answer) {
  const std::uint64_t id = answer.id;
  const absl::Status status = answer.reply.status;
  rejoining_ = false;
  if (id != session::kHeartbeatId && pending_.Settle(std::move(answer))) {
    callers_turn_until_ = last_heard_ + kCallersTurn;
  }
  if (id == 0) return;
  if (id == session::kHeartbeatId || id == poll_) {
    if (!status.ok() && !absl::IsCancelled(status)) Fail(status);
  } else if (id == registration_ && status.ok()) {
    registered_ = true;
    if (options_.poll_for_errors) poll_ = pending_.Post(store::PollForError{}, nullptr);
  } else if (id == shutdown_ && status.ok()) {
    ended_ = true;  // The service may now go away, and that is no failure.
  }
}

// The link keeps beating, so that the service does not take this rank for a second failure.
void StoreLink::Fail(const absl::Status& error) {
  if (ended_ || !failure_.ok()) return;
  if (registered_) failure_ = error;
  if (registered_ && options_.on_failure) {
    callback_thread_ = std::thread(options_.on_failure, error);
  } else {
    Refuse(error);
  }
}

void StoreLink::Refuse(const absl::Status& error) {
  refusal_.Update(error);
  pending_.Refuse(refusal_);
}

void StoreLink::End(const absl::Status& error) {
  if (ended_) return;
  Fail(error);
  Refuse(error);
  ended_ = true;
  if (pending_.stream() != nullptr) pending_.stream()->Cancel();
}

absl::Status StoreLink::Named(absl::StatusCode code, absl::string_view problem) const {
  std::string address =
      (registered_ ? service_->host_port() : options_.addresses.front()).ToString();
  if (options_.elected) address = JoinAddresses(options_.addresses);
  return {code, absl::StrCat(options_.service_name, " at ", Printable(address), " ", problem)};
}

}  // namespace muster
