#include "rpc/client/pending_calls.h"

#include <utility>

namespace muster {

void PendingCalls::Attach(ClientStream& stream, const session::Hello& hello) {
  stream_ = &stream;
  // On a rejoin the count goes on, since the calls that are sent again carry it.
  if (!hello.resume && !hello.rejoin) answers_read_ = 0;
  Send({.body = hello});
  Heartbeat();  // First, because the service waits only briefly after a dropped stream.
  for (const auto& [id, entry] : calls_) {
    for (const absl::Cord& message : entry.messages) stream.Send(message);
  }
}

std::uint64_t PendingCalls::Post(store::Request request, Waiter* waiter) {
  const std::uint64_t id = ++last_id_;
  const bool writes = IsWrite(request) || IsOneOf<store::LiveRanks>(request);
  if (writes) writes_.insert(id);
  calls_[id] = {
      Send({.id = id, .body = std::move(request), .oldest_write = writes ? *writes_.begin() : 0}),
      waiter};
  waiters_ += waiter != nullptr ? 1 : 0;
  return id;
}

void PendingCalls::Heartbeat() {
  Send({session::kHeartbeatId, store::Request(store::Heartbeat{})});
}

void PendingCalls::Leave() { Send({.body = session::Leave{}}); }

void PendingCalls::Abandon(std::uint64_t id) {
  const auto call = calls_.find(id);
  if (call != calls_.end()) call->second.messages = Send({id, session::Abandon{}});
}

void PendingCalls::Release(std::uint64_t id) {
  const auto call = calls_.find(id);
  if (call != calls_.end() && std::exchange(call->second.waiter, nullptr) != nullptr) --waiters_;
}

bool PendingCalls::Settle(session::Answer answer) {
  ++answers_read_;
  writes_.erase(answer.id);
  const auto call = calls_.extract(answer.id);
  if (!call || call.mapped().waiter == nullptr) return false;
  Wake(call.mapped(), std::move(answer.reply));
  return true;
}

void PendingCalls::Refuse(const absl::Status& error) {
  for (auto& [id, entry] : calls_) {
    if (entry.waiter == nullptr) continue;
    Wake(entry, error);
    Abandon(id);
  }
}

session::Messages PendingCalls::Send(session::Call call) {
  call.answers_read = answers_read_;
  session::Messages messages = Encode(call);
  if (stream_ != nullptr) {
    for (const absl::Cord& message : messages) stream_->Send(message);
  }
  return messages;
}

void PendingCalls::Wake(Entry& entry, absl::StatusOr<store::Reply> outcome) {
  Waiter& waiter = *std::exchange(entry.waiter, nullptr);
  --waiters_;
  waiter.outcome = std::move(outcome);
  waiter.settled.notify_one();
}

}  // namespace muster
