#include "coordinator/core/store_service.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/storage/journal.h"
#include "protocol/store/store_machine.h"

namespace muster {

using store::CallId;
using store::Record;
using store::StoreMachine;

class StoreService::Impl {
 public:
  Impl(Options options, StoreMachine machine)
      : options_(std::move(options)), machine_(std::move(machine)) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    timer_changed_.notify_one();
    journal_changed_.notify_all();
  }

  absl::Status Start() {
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

 private:
  friend class StoreService;

  // An answer that may depend on the first `after` records.
  struct Held {
    std::uint64_t after = 0;
    CallId call = {};
    store::Reply reply;
  };

  // The caller of these holds the lock.
  bool IsHealthy() {
    if (options_.storage && health_.ok()) health_ = options_.storage->CheckLease();
    return health_.ok();
  }

  std::vector<Record> Snapshot() const {
    std::vector<Record> records = machine_.Snapshot();
    records.front().identity = identity_;
    return records;
  }

  void Answer(CallId call, const store::Reply& reply) {
    if (const auto callback = callbacks_.extract(call)) callback.mapped()(reply);
  }

  void Deliver(store::Outbox outbox, std::optional<CallId> urgent = std::nullopt) {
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

  void RunTimer() {
    std::unique_lock lock(mutex_);
    while (!stopping_ && IsHealthy()) {
      Deliver(machine_.Tick(MonotonicNow()));
      timer_due_ = machine_.wake_at();
      WaitUntil(timer_changed_, lock, timer_due_);
    }
  }

  // All that came during one write goes into the next, so a slow disk delays calls but does not
  // limit their number, and no heartbeat waits for it.
  void RunJournalWriter() {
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

  const Options options_;
  const std::uint64_t incarnation_ = RandomId();
  std::uint64_t identity_ = 0;
  std::optional<Journal> journal_;

  std::mutex mutex_;
  StoreMachine machine_;
  std::unordered_map<CallId, OnReply> callbacks_;
  std::uint64_t last_call_ = 0;
  std::vector<Record> unstored_;
  std::uint64_t recorded_ = 0;
  std::uint64_t stored_ = 0;
  std::deque<Held> held_;
  absl::Status health_;
  absl::Time timer_due_ = absl::InfinitePast();
  bool stopping_ = false;
  std::condition_variable timer_changed_;
  std::condition_variable journal_changed_;
  std::jthread journal_writer_;
  std::jthread timer_;
};

absl::StatusOr<std::unique_ptr<StoreService>> StoreService::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  MUSTER_ASSIGN_OR_RETURN(StoreMachine machine, StoreMachine::Create(options.store));
  auto impl = std::make_unique<Impl>(std::move(options), std::move(machine));
  MUSTER_RETURN_IF_ERROR(impl->Start());
  return std::unique_ptr<StoreService>(new StoreService(std::move(impl)));
}

absl::Status StoreService::Options::Validate() const {
  if (heartbeat_timeout <= absl::ZeroDuration() || xla_heartbeat_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("the heartbeat timeout must be above zero");
  }
  return store.Validate();
}

StoreService::StoreService(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
StoreService::~StoreService() = default;

const StoreService::Options& StoreService::options() const { return impl_->options_; }
std::uint64_t StoreService::incarnation() const { return impl_->incarnation_; }
std::uint64_t StoreService::identity() const { return impl_->identity_; }

CallId StoreService::Submit(const store::Caller& caller, store::Request request, OnReply on_reply,
                            const store::RequestId& request_id) {
  const std::lock_guard lock(impl_->mutex_);
  const CallId call{++impl_->last_call_};
  if (!impl_->IsHealthy()) return call;
  const bool urgent = std::holds_alternative<store::Heartbeat>(request);
  impl_->callbacks_.emplace(call, std::move(on_reply));
  impl_->Deliver(impl_->machine_.Call(MonotonicNow(), call, caller, std::move(request),
                                      impl_->journal_ ? request_id : store::RequestId()),
                 urgent ? std::optional(call) : std::nullopt);
  return call;
}

bool StoreService::Abandon(CallId call) {
  const std::lock_guard lock(impl_->mutex_);
  if (impl_->callbacks_.erase(call) == 0) return false;
  impl_->machine_.Abandon(call);  // It has none, if the answer is only waiting to be stored.
  return true;
}

std::optional<store::MissingRanks> StoreService::Withdraw(CallId call) {
  const std::lock_guard lock(impl_->mutex_);
  std::optional<store::MissingRanks> missing = impl_->machine_.Withdraw(call);
  if (missing) impl_->callbacks_.erase(call);
  return missing;
}

void StoreService::Lost(const store::Caller& caller, absl::Duration grace) {
  const std::lock_guard lock(impl_->mutex_);
  if (impl_->IsHealthy()) impl_->Deliver(impl_->machine_.Lost(MonotonicNow(), caller, grace));
}

void StoreService::NotePhase(int first, int ranks, store::Phase phase) {
  const std::lock_guard lock(impl_->mutex_);
  if (impl_->IsHealthy())
    impl_->Deliver(impl_->machine_.NotePhase(MonotonicNow(), first, ranks, phase));
}

void StoreService::Reset() {
  const std::lock_guard lock(impl_->mutex_);
  if (impl_->IsHealthy()) impl_->Deliver(impl_->machine_.Reset(MonotonicNow()));
}

void StoreService::Flush() {
  std::unique_lock lock(impl_->mutex_);
  const std::uint64_t upto = impl_->recorded_;
  impl_->journal_changed_.wait(lock,
                               [&] { return impl_->stored_ >= upto || !impl_->health_.ok(); });
}

store::Summary StoreService::summary() const {
  const std::lock_guard lock(impl_->mutex_);
  return impl_->machine_.summary();
}

absl::Status StoreService::health() const {
  const std::lock_guard lock(impl_->mutex_);
  impl_->IsHealthy();
  return impl_->health_;
}

}  // namespace muster
