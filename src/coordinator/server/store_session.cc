#include "coordinator/server/store_session.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/text.h"

namespace muster {
namespace {

std::size_t SizeOf(const session::Messages& messages) {
  std::size_t bytes = 0;
  for (const absl::Cord& message : messages) bytes += message.size();
  return bytes;
}

}  // namespace

StoreSession::~StoreSession() {
  std::unique_lock lock(mutex_);
  const auto pending = std::exchange(pending_, {});
  lock.unlock();
  for (const auto& [id, call] : pending) store_service_.Abandon(call);
}

void StoreSession::Attach(ServerStream& stream, std::uint64_t answers_read) {
  const std::lock_guard lock(mutex_);
  stream_ = &stream;
  Forget(answers_read);
  for (const session::Messages& answer : unread_) Send(answer);
}

void StoreSession::Detach() {
  const std::lock_guard lock(mutex_);
  stream_ = nullptr;
}

bool StoreSession::registered() const {
  const std::lock_guard lock(mutex_);
  return registered_;
}

absl::Status StoreSession::Handle(session::Call call) {
  std::unique_lock lock(mutex_);
  Forget(call.answers_read);
  if (unread_.size() >= kMaxUnreadAnswers) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this client has left ", kMaxUnreadAnswers, " answers unread"));
  }
  auto* request = std::get_if<store::Request>(&call.body);
  const bool abandons = std::holds_alternative<session::Abandon>(call.body);
  if (request == nullptr && !abandons) return session::Malformed();
  if (request != nullptr && std::holds_alternative<store::Heartbeat>(*request)) {
    lock.unlock();
    Heartbeat();
    return absl::OkStatus();
  }
  if (call.id <= last_id_) {
    lock.unlock();
    if (abandons) Abandon(call.id);
    return absl::OkStatus();
  }

  last_id_ = call.id;
  if (abandons) {
    Answer(call.id, {absl::CancelledError("the call was abandoned before it came")});
  } else if (absl::Status room = CheckRoom(); !room.ok()) {
    Answer(call.id, {std::move(room)});
  } else {
    pending_.try_emplace(call.id);
    lock.unlock();
    Submit(call.id, std::move(*request), call.oldest_write);
  }
  return absl::OkStatus();
}

void StoreSession::Heartbeat() {
  const auto answer = [this](const store::Reply& reply) {
    const std::lock_guard lock(mutex_);
    Send(Encode(session::Answer{session::kHeartbeatId, reply}));
  };
  // The store service would take a heartbeat from a process that it has turned away for its rank's
  // failure.
  if (registered()) {
    store_service_.Submit(caller_, store::Heartbeat{}, answer);  // Answered before it returns.
  } else {
    answer({});
  }
}

void StoreSession::Submit(std::uint64_t id, store::Request request, std::uint64_t oldest_write) {
  auto* registration = std::get_if<store::Register>(&request);
  const bool registers = registration != nullptr;
  if (registers) {
    registration->heartbeat_timeout = store_service_.options().heartbeat_timeout;
    registration->proves_death = false;  // Its stream does that.
  }
  const store::CallId call =
      store_service_.Submit(caller_, std::move(request),
                            [this, id, registers](const store::Reply& reply) {
                              const std::lock_guard lock(mutex_);
                              registered_ |= registers && reply.status.ok();
                              Answer(id, reply);
                              pending_.erase(id);
                            },
                            {oldest_write != 0 ? id : 0, oldest_write});
  const std::lock_guard lock(mutex_);
  if (const auto entry = pending_.find(id); entry != pending_.end()) entry->second = call;
}

void StoreSession::Abandon(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto entry = pending_.find(id);
  if (entry == pending_.end()) return;
  const store::CallId call = entry->second;
  lock.unlock();
  std::optional<store::MissingRanks> missing = store_service_.Withdraw(call);
  if (!missing) return;
  lock.lock();
  pending_.erase(id);
  Answer(id, {.status = absl::CancelledError("the call was abandoned"),
              .missing = *std::move(missing)});
}

absl::Status StoreSession::CheckRoom() const {
  if (pending_.size() >= kMaxPendingCalls) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this client has ", kMaxPendingCalls, " calls waiting, which is the limit"));
  }
  if (std::max(unread_bytes_, stream_ != nullptr ? stream_->unsent_bytes() : 0) > kMaxUnreadBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("this client has yet to read over ",
                                                     HumanBytes(kMaxUnreadBytes), " of answers"));
  }
  return absl::OkStatus();
}

void StoreSession::Forget(std::uint64_t answers_read) {
  for (; answers_read_ < answers_read && !unread_.empty(); ++answers_read_) {
    unread_bytes_ -= SizeOf(unread_.front());
    unread_.pop_front();
  }
}

void StoreSession::Answer(std::uint64_t id, const store::Reply& reply) {
  unread_.push_back(Encode(session::Answer{id, reply}));
  unread_bytes_ += SizeOf(unread_.back());
  Send(unread_.back());
}

void StoreSession::Send(const session::Messages& messages) {
  if (stream_ == nullptr) return;
  for (const absl::Cord& message : messages) stream_->Send(message);
}

}  // namespace muster
