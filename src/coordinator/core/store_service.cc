#include "coordinator/core/store_service.h"

#include <algorithm>
#include <utility>

#include "base/checks.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"

namespace muster {

using store::CallId;
using store::Record;
using store::StoreMachine;

absl::StatusOr<std::unique_ptr<StoreService>> StoreService::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  MUSTER_ASSIGN_OR_RETURN(StoreMachine machine, StoreMachine::Create(options.store));
  std::unique_ptr<StoreService> service(new StoreService(std::move(options), std::move(machine)));
  MUSTER_RETURN_IF_ERROR(service->Open());
  return service;
}

absl::Status StoreService::Options::Validate() const {
  MUSTER_RETURN_IF_ERROR(CheckTimeouts(
      {{"the heartbeat timeout", std::min(heartbeat_timeout, xla_heartbeat_timeout)}}));
  return store.Validate();
}

StoreService::StoreService(Options options, StoreMachine machine)
    : options_(std::move(options)), incarnation_(RandomId()), machine_(std::move(machine)) {}

StoreService::~StoreService() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  timer_changed_.notify_one();
  journal_changed_.notify_all();
}

absl::Status StoreService::Open() {
  if (options_.storage) {
    journal_.emplace(options_.storage);
    identity_ = RandomId();
    MUSTER_RETURN_IF_ERROR(journal_->Replay([this](const Record& record) {
      if (record.identity != 0) identity_ = record.identity;
      machine_.Restore(MonotonicNow(), record);
    }));
    MUSTER_RETURN_IF_ERROR(journal_->Rewrite(Snapshot()));
    // Again, so that the time that this took is not held against the ranks.
    machine_.Restore(MonotonicNow(), Snapshot().front());
    journal_writer_ = std::jthread([this] { RunJournalWriter(); });
  }
  timer_ = std::jthread([this] { RunTimer(); });
  return absl::OkStatus();
}

CallId StoreService::Submit(const store::Caller& caller, store::Request request, OnReply on_reply,
                            const store::RequestId& request_id) {
  const std::lock_guard lock(mutex_);
  const CallId call{++last_call_};
  if (!IsHealthy()) return call;
  const bool urgent = std::holds_alternative<store::Heartbeat>(request);
  callbacks_.emplace(call, std::move(on_reply));
  Deliver(machine_.Call(MonotonicNow(), call, caller, std::move(request),
                        journal_ ? request_id : store::RequestId()),
          urgent ? std::optional(call) : std::nullopt);
  return call;
}

bool StoreService::Abandon(CallId call) {
  const std::lock_guard lock(mutex_);
  if (callbacks_.erase(call) == 0) return false;
  machine_.Abandon(call);  // It has none, if the answer is only waiting to be stored.
  return true;
}

std::optional<store::MissingRanks> StoreService::Withdraw(CallId call) {
  const std::lock_guard lock(mutex_);
  std::optional<store::MissingRanks> missing = machine_.Withdraw(call);
  if (missing) callbacks_.erase(call);
  return missing;
}

void StoreService::Lost(const store::Caller& caller, absl::Duration grace) {
  const std::lock_guard lock(mutex_);
  if (IsHealthy()) Deliver(machine_.Lost(MonotonicNow(), caller, grace));
}

void StoreService::NotePhase(int first, int ranks, store::Phase phase) {
  const std::lock_guard lock(mutex_);
  if (IsHealthy()) Deliver(machine_.NotePhase(MonotonicNow(), first, ranks, phase));
}

void StoreService::Reset() {
  const std::lock_guard lock(mutex_);
  if (IsHealthy()) Deliver(machine_.Reset(MonotonicNow()));
}

void StoreService::Flush() {
  std::unique_lock lock(mutex_);
  const std::uint64_t upto = recorded_;
  journal_changed_.wait(lock, [&] { return stored_ >= upto || !health_.ok(); });
}

store::Summary StoreService::summary() const {
  const std::lock_guard lock(mutex_);
  return machine_.summary();
}

absl::Status StoreService::health() const {
  const std::lock_guard lock(mutex_);
  IsHealthy();
  return health_;
}

bool StoreService::IsHealthy() const {
  if (options_.storage && health_.ok()) health_ = options_.storage->CheckLease();
  return health_.ok();
}

std::vector<Record> StoreService::Snapshot() const {
  std::vector<Record> records = machine_.Snapshot();
  records.front().identity = identity_;
  return records;
}

void StoreService::Answer(CallId call, const store::Reply& reply) {
  if (const auto callback = callbacks_.extract(call)) callback.mapped()(reply);
}

void StoreService::Deliver(store::Outbox outbox, std::optional<CallId> urgent) {
  if (journal_ && !outbox.record.empty()) {
    unstored_.push_back(std::move(outbox.record));
    ++recorded_;
    journal_changed_.notify_all();
  }
  for (auto& [call, reply] : outbox.replies) {
    if (stored_ == recorded_ || call == urgent) {
      Answer(call, reply);
    } else {
      held_.push_back({recorded_, call, std::move(reply)});
    }
  }
  for (const std::string& line : outbox.trouble) {
    if (options_.on_trouble) options_.on_trouble(line);
  }
  if (machine_.wake_at() < timer_due_) {
    timer_due_ = machine_.wake_at();
    timer_changed_.notify_one();
  }
}

void StoreService::RunTimer() {
  std::unique_lock lock(mutex_);
  while (!stopping_ && IsHealthy()) {
    Deliver(machine_.Tick(MonotonicNow()));
    timer_due_ = machine_.wake_at();
    WaitUntil(timer_changed_, lock, timer_due_);
  }
}

// All that came during one write goes into the next, so a slow disk delays calls but does not
// limit their number, and no heartbeat waits for it.
void StoreService::RunJournalWriter() {
  std::unique_lock lock(mutex_);
  while (health_.ok()) {
    journal_changed_.wait(lock, [&] { return stopping_ || !unstored_.empty(); });
    if (unstored_.empty()) return;
    const std::uint64_t upto = recorded_;
    std::vector<Record> records = std::exchange(unstored_, {});
    const bool rewrite = journal_->wants_rewrite();
    if (rewrite) records = Snapshot();
    lock.unlock();
    const absl::Status written = rewrite ? journal_->Rewrite(records) : journal_->Append(records);
    lock.lock();
    health_.Update(written);
    if (health_.ok()) stored_ = upto;
    for (; !held_.empty() && held_.front().after <= stored_; held_.pop_front()) {
      Answer(held_.front().call, held_.front().reply);
    }
    journal_changed_.notify_all();
  }
}

}  // namespace muster
