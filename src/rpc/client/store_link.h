#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "base/spin_wait.h"
#include "muster/coordination_client.h"
#include "protocol/store/calls.h"
#include "rpc/client/dial.h"
#include "rpc/client/pending_calls.h"
#include "rpc/client/reconnector.h"

namespace muster {

// What a CoordinationClient and its Stores share: one incarnation's session with the store's
// service, its heartbeats and its calls. Thread-safe.
class StoreLink final : private Reconnector {
 public:
  // How long a call may wait for other ranks.
  struct Wait {
    absl::Duration timeout;
    std::string topic;  // As in "waiting for rank 2 to connect": "to connect".
  };

  // `addresses` are those of `options`, which are valid.
  StoreLink(CoordinationClient::Options options, const std::vector<HostPort>& addresses);
  ~StoreLink() override { Stop(); }

  // These are as in CoordinationClient.
  absl::Status Connect();
  absl::Status Shutdown();
  void Disconnect();
  void Close();  // The client is being destroyed. Not from `on_failure`.
  absl::Status Barrier(const std::string& name, absl::Duration timeout,
                       const std::vector<int>& ranks);
  absl::Status health() const;
  std::optional<SocketAddress> service() const;

  // The reply's status is OK.
  absl::StatusOr<store::Reply> Call(store::Request request,
                                    const std::optional<Wait>& wait = std::nullopt);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Waiter = PendingCalls::Waiter;

  // From the start of Connect(). If that fails, the next one begins afresh.
  struct State {
    bool started = false;
    store::Caller caller;
    PendingCalls pending;
    session::Reader<session::ServiceMessage> reader;  // For the thread that is pumping.
    bool pumping = false;                             // Some thread is in the stream's Next().
    bool watching = false;                            // The link's thread is in its AwaitWork().
    absl::Time callers_turn_until = absl::InfinitePast();

    // The calls whose answers change the link. Zero for none.
    std::uint64_t registration = 0;
    std::uint64_t poll = 0;
    std::uint64_t shutdown = 0;

    bool registered = false;
    bool rejoining = false;  // A later run of the service has yet to answer.
    bool ended = false;      // It will not dial again.
    bool disconnected = false;
    absl::Status failure;  // What health() gives.
    absl::Status refusal;  // What calls fail with.
    absl::Status outage;   // Why there is no stream.

    std::optional<SocketAddress> service;
    session::HelloResponse hello_response;
    std::uint64_t attempts = 0;
    bool answer_coming = false;  // The start of one has come.
    bool said_waiting = false;
    absl::Time last_heard;
    absl::Time refused_since = absl::InfiniteFuture();
  };

  struct Rounds {
    std::int64_t next = 0;
    bool waiting = false;
  };

  // On a caller's thread.
  // An error means that the service gave no verdict. The call is then withdrawn.
  absl::StatusOr<store::Reply> Ask(store::Request request, const std::optional<Wait>& wait);
  absl::Status Await(Lock& lock, Waiter& waiter, absl::Time deadline);
  absl::StatusOr<store::Reply> Withdraw(Lock& lock, std::uint64_t id, Waiter& waiter,
                                        const Wait& wait);
  absl::Status NoAnswer(absl::Duration within) const;

  // On the link's own thread.
  Outcome Attempt() override;
  Dialed Dial();
  absl::Status Greet(ClientStream& stream, const std::string& hello_response);
  absl::Status Follow(Lock& lock);
  void NoteOutage(const absl::Status& why, bool refused);
  void CheckSilence();

  // On either, with the lock.
  ClientStream::Event Pump(Lock& lock, absl::Time deadline, SpinWait* spin = nullptr);
  void Receive(session::Answer answer);
  void Fail(const absl::Status& error);
  void Refuse(const absl::Status& error);
  void End(const absl::Status& error);
  absl::Status Named(absl::StatusCode code, absl::string_view problem) const;

  const CoordinationClient::Options options_;
  const bool one_attempt_ = options_.init_timeout == absl::ZeroDuration();  // At first.
  const absl::Duration heartbeat_timeout_;

  std::mutex lifecycle_mutex_;  // Held through Connect() and Shutdown().
  std::optional<absl::Status> shutdown_result_;
  std::mutex thread_mutex_;  // Held while the link's thread starts or stops.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  State state_;
  FailureDetector detector_;
  SpinWait spin_;  // For the caller that is pumping.
  std::unordered_map<std::string, Rounds> barriers_;
  std::jthread callback_thread_;
};

}  // namespace muster
