#include "rpc/client/pending_calls.h"

#include <utility>

namespace muster {

void CallLedger::Attach(ClientStream& stream, const session::Hello& hello) {
  stream_ = &stream;
  // On a rejoin the count goes on, since the calls that are sent again carry it.
  if (!hello.resume && !hello.rejoin) answers_read_ = 0;
  Send({.body = hello});
  Heartbeat();  // First, because the service has little patience after a dropped stream.
  for (const auto& [id, entry] : calls_) {
    for (const absl::Cord& message : entry.messages) stream.Send(message);
  }
}

std::uint64_t CallLedger::Post(coordination::Request request, Waiter* waiter) {
  const std::uint64_t id = ++last_id_;
  const bool writes = IsWrite(request) || IsOneOf<coordination::LiveNodes>(request);
  if (writes) writes_.insert(id);
  calls_[id] = {
      Send({.id = id, .body = std::move(request), .oldest_write = writes ? *writes_.begin() : 0}),
      waiter};
  waiters_ += waiter != nullptr ? 1 : 0;
  return id;
}

void CallLedger::Heartbeat() {
  Send({session::kHeartbeatId, coordination::Request(coordination::Heartbeat{})});
}

void CallLedger::Leave() { Send({.body = session::Leave{}}); }

void CallLedger::Abandon(std::uint64_t id) {
  const auto call = calls_.find(id);
  if (call != calls_.end()) call->second.messages = Send({id, session::Abandon{}});
}

void CallLedger::Release(std::uint64_t id) {
  const auto call = calls_.find(id);
  if (call != calls_.end() && std::exchange(call->second.waiter, nullptr) != nullptr) --waiters_;
}

bool CallLedger::Settle(session::Answer answer) {
  ++answers_read_;
  writes_.erase(answer.id);
  const auto call = calls_.extract(answer.id);
  if (!call || call.mapped().waiter == nullptr) return false;
  Wake(call.mapped(), std::move(answer.reply));
  return true;
}

void CallLedger::Refuse(const absl::Status& error) {
  for (auto& [id, entry] : calls_) {
    if (entry.waiter == nullptr) continue;
    Wake(entry, error);
    Abandon(id);
  }
}

std::vector<absl::Cord> CallLedger::Send(session::Call call) {
  call.answers_read = answers_read_;
  std::vector<absl::Cord> messages = Encode(call);
  if (stream_ != nullptr) {
    for (const absl::Cord& message : messages) stream_->Send(message);
  }
  return messages;
}

void CallLedger::Wake(Entry& entry, absl::StatusOr<coordination::Reply> outcome) {
  Waiter& waiter = *std::exchange(entry.waiter, nullptr);
  --waiters_;
  waiter.outcome = std::move(outcome);
  waiter.settled.notify_one();
}

}  // namespace muster
