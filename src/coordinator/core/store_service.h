#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/storage/journal.h"
#include "coordinator/storage/storage.h"
#include "protocol/store/store_machine.h"

namespace muster {

// Runs the store's machine (ranks, store, barriers) with a clock and a timer. Every wire
// protocol is an adapter onto it. Thread-safe.
class StoreService {
 public:
  struct Options {
    store::Options store;
    absl::Duration heartbeat_timeout = absl::Seconds(5);        // For native clients.
    absl::Duration xla_heartbeat_timeout = absl::Seconds(100);  // XLA's own default.

    // A rank has failed, or start-up has long been waiting for some. Called as a reply is.
    std::function<void(const std::string& line)> on_trouble;
    // If set, the state outlives this run, and nothing is answered before it is stored.
    std::shared_ptr<Storage> storage;

    absl::Status Validate() const;
  };

  // Called once, unless the call is abandoned: within Submit(), or later on any thread, though
  // never later for a heartbeat. It runs under the store service's lock, so it must not block or
  // call back.
  using OnReply = std::function<void(const store::Reply&)>;

  static absl::StatusOr<std::unique_ptr<StoreService>> Start(Options options);
  StoreService(const StoreService&) = delete;
  StoreService& operator=(const StoreService&) = delete;
  ~StoreService();

  const Options& options() const { return options_; }
  std::uint64_t incarnation() const { return incarnation_; }  // Of this run; never zero.
  std::uint64_t identity() const { return identity_; }        // Of the stored state, or else zero.

  store::CallId Submit(const store::Caller& caller, store::Request request, OnReply on_reply,
                       const store::RequestId& request_id = {});

  // Frees a wait, and withdraws its arrival. False if it was answered already. Either way, its
  // callback is not running and will not run once this returns.
  bool Abandon(store::CallId call);

  // The same, unless its answer is decided and only waits to be stored. Then that is still given,
  // and the result is empty.
  std::optional<store::MissingRanks> Withdraw(store::CallId call);

  // The caller's connection has dropped. It fails unless it is heard from within `grace`. Ignored
  // for a process that has shut down or been replaced.
  void Lost(const store::Caller& caller, absl::Duration grace);

  // These two are as in StoreMachine.
  void NotePhase(int first, int ranks, store::Phase phase);
  void Reset();

  // Returns once every answer that is decided has been given, or never will be.
  void Flush();

  store::Summary summary() const;

  // Not OK once the state could not be stored, or another coordinator may have been elected. From
  // then on it answers nothing.
  absl::Status health() const;

 private:
  // An answer that may depend on the first `after` records.
  struct Held {
    std::uint64_t after = 0;
    store::CallId call = {};
    store::Reply reply;
  };

  StoreService(Options options, store::StoreMachine machine);
  absl::Status Open();
  void RunTimer();
  void RunJournalWriter();

  // The caller of these holds the lock.
  bool IsHealthy() const;
  std::vector<store::Record> Snapshot() const;
  void Answer(store::CallId call, const store::Reply& reply);
  void Deliver(store::Outbox outbox, std::optional<store::CallId> urgent = std::nullopt);

  const Options options_;
  const std::uint64_t incarnation_;
  std::uint64_t identity_ = 0;
  std::optional<Journal> journal_;

  mutable std::mutex mutex_;
  store::StoreMachine machine_;
  std::unordered_map<store::CallId, OnReply> callbacks_;
  std::uint64_t last_call_ = 0;
  std::vector<store::Record> unstored_;
  std::uint64_t recorded_ = 0;
  std::uint64_t stored_ = 0;
  std::deque<Held> held_;
  mutable absl::Status health_;
  absl::Time timer_due_ = absl::InfinitePast();
  bool stopping_ = false;
  std::condition_variable timer_changed_;
  std::condition_variable journal_changed_;
  std::jthread journal_writer_;
  std::jthread timer_;
};

}  // namespace muster
