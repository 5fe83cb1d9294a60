#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>

#include <absl/status/status.h>

#include "coordinator/core/store_service.h"
#include "rpc/codec/session.h"
#include "rpc/stream/stream_server.h"

namespace muster {

// One client's calls and answers. It outlives a stream, so that a call is applied once however
// often it is sent. For the service's thread; the store service's answers come on any.
class StoreSession {
 public:
  static constexpr std::size_t kMaxPendingCalls = 4096;
  static constexpr std::size_t kMaxUnreadAnswers = 4 * kMaxPendingCalls;
  static constexpr std::size_t kMaxUnreadBytes = std::size_t{1} << 30U;

  StoreSession(StoreService& store_service, const session::Hello& hello, std::uint64_t answers_read)
      : store_service_(store_service),
        caller_(hello.caller),
        registered_(hello.rejoin),
        answers_read_(answers_read) {}
  StoreSession(const StoreSession&) = delete;
  StoreSession& operator=(const StoreSession&) = delete;
  ~StoreSession();  // Frees its waits.

  // Answers go to `stream` from now on, beginning with those that the client has not read.
  void Attach(ServerStream& stream, std::uint64_t answers_read);
  void Detach();

  // An error should end the stream.
  absl::Status Handle(session::Call call);
  void Heartbeat();

  bool registered() const;

 private:
  void Submit(std::uint64_t id, store::Request request, std::uint64_t oldest_write);
  void Abandon(std::uint64_t id);

  // These need the lock.
  absl::Status CheckRoom() const;
  void Forget(std::uint64_t answers_read);
  void Answer(std::uint64_t id, const store::Reply& reply);
  void Send(const session::Messages& messages);

  StoreService& store_service_;
  const store::Caller caller_;
  std::uint64_t last_id_ = session::kHeartbeatId;

  // Answers take the store service's lock and then this one, so the store service is never called
  // with it.
  mutable std::mutex mutex_;
  ServerStream* stream_ = nullptr;
  bool registered_ = false;
  std::map<std::uint64_t, store::CallId> pending_;  // By the client's number.
  std::list<session::Messages> unread_;             // An empty deque would take 600 bytes.
  std::size_t unread_bytes_ = 0;
  std::uint64_t answers_read_ = 0;
};

}  // namespace muster
