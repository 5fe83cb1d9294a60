#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "protocol/store/calls.h"
#include "rpc/client/dial.h"
#include "rpc/client/leader_watch.h"
#include "rpc/client/pending_calls.h"
#include "rpc/grpc/client_stream.h"

namespace muster {

// One incarnation's session with the coordination service: its stream, which is dialled again when
// it drops, its heartbeats, and its calls. Thread-safe.
class StoreLink {
 public:
  struct Options {
    std::vector<HostPort> addresses;  // At least one.
    bool elected = false;             // They are several coordinators, and not several ways to one.
    ClientStream::Options stream;
    int rank = 0;
    bool one_attempt = false;  // To reach the service, at first.
    bool poll_for_errors = true;
    absl::Duration rpc_timeout;
    absl::Duration heartbeat_interval;
    absl::Duration heartbeat_timeout;
    std::function<void(const absl::Status&)> on_failure;  // See CoordinationClient.
    std::string service_name;
  };

  // How long a call may wait for other ranks.
  struct Wait {
    absl::Duration timeout;
    std::string topic;  // As in "waiting for rank 2 to connect": "to connect".
  };

  explicit StoreLink(Options options);  // Begins to dial.
  StoreLink(const StoreLink&) = delete;
  StoreLink& operator=(const StoreLink&) = delete;
  ~StoreLink();

  // An error means that the service gave no verdict. The call is then withdrawn.
  absl::StatusOr<store::Reply> Call(store::Request request,
                                    const std::optional<Wait>& wait = std::nullopt);

  // Tells the service, and hangs up. Pending and later calls fail. Safe to repeat.
  void Close();
  // After Close(), and not from `on_failure`.
  void AwaitCallback();

  absl::Status health() const;
  std::optional<SocketAddress> service() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Waiter = PendingCalls::Waiter;

  // On a caller's thread.
  absl::Status Await(Lock& lock, Waiter& waiter, absl::Time deadline);
  absl::StatusOr<store::Reply> Withdraw(Lock& lock, std::uint64_t id, Waiter& waiter,
                                        const Wait& wait);
  absl::Status NoAnswer(absl::Duration within) const;

  // On the link's own thread.
  void Run();
  absl::StatusOr<std::vector<SocketAddress>> Targets();
  Dialed Dial();
  void OnElected();
  absl::Status Greet(ClientStream& stream, const std::string& hello_response);
  absl::Status Follow(Lock& lock);
  void NoteOutage(const absl::Status& why, bool refused);
  void CheckSilence();

  // On either, with the lock.
  ClientStream::Event Pump(Lock& lock, absl::Time deadline);
  void Receive(session::Answer answer);
  void Fail(const absl::Status& error);
  void Refuse(const absl::Status& error);
  void End(const absl::Status& error);
  absl::Status Named(absl::StatusCode code, absl::string_view problem) const;

  const Options options_;
  const store::Caller caller_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  PendingCalls pending_;
  bool pumping_ = false;  // Some thread is in the stream's Next().
  absl::Time callers_turn_until_ = absl::InfinitePast();

  // The calls whose answers change the link. Zero for none.
  std::uint64_t registration_ = 0;
  std::uint64_t poll_ = 0;
  std::uint64_t shutdown_ = 0;

  bool registered_ = false;
  bool rejoining_ = false;  // A later run of the service has yet to answer.
  bool leader_changed_ = false;
  bool ended_ = false;    // It will not dial again.
  absl::Status failure_;  // What health() gives.
  absl::Status refusal_;  // What calls fail with.
  absl::Status outage_;   // Why there is no stream.

  std::optional<SocketAddress> service_;
  session::HelloResponse hello_response_;
  std::uint64_t attempts_ = 0;
  bool bulk_coming_ = false;
  bool said_waiting_ = false;
  absl::Time last_heard_;
  absl::Time last_checked_;
  absl::Time refused_since_ = absl::InfiniteFuture();

  std::once_flag closed_;
  std::thread callback_thread_;
  std::optional<LeaderWatch> watch_;
  std::thread thread_;
};

}  // namespace muster
