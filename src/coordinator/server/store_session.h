#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <unordered_map>

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "coordinator/core/store_service.h"
#include "rpc/codec/session.h"
#include "rpc/grpc/stream_service.h"

namespace muster {

// One client's calls and answers. It outlives a stream, so that a call is applied once however
// often it is sent. For the service's thread; the hub's answers come on any.
class NodeSession {
 public:
  static constexpr std::size_t kMaxPendingCalls = 4096;
  static constexpr std::size_t kMaxUnreadAnswers = 4 * kMaxPendingCalls;

  NodeSession(Hub& hub, const session::Hello& hello, std::uint64_t answers_read)
      : hub_(hub), caller_(hello.caller), registered_(hello.rejoin), answers_read_(answers_read) {}
  NodeSession(const NodeSession&) = delete;
  NodeSession& operator=(const NodeSession&) = delete;
  ~NodeSession();  // Frees its waits.

  // Answers go to `stream` from now on, beginning with those that the client has not read.
  void Attach(ServerStream& stream, std::uint64_t answers_read);
  void Detach();

  // An error should end the stream.
  absl::Status Handle(session::Call call);
  void Heartbeat();

  bool registered() const;

 private:
  void Submit(std::uint64_t id, coordination::Request request, std::uint64_t oldest_write);
  void Abandon(std::uint64_t id);

  // These need the lock.
  absl::Status CheckRoom() const;
  void Forget(std::uint64_t answers_read);
  void Answer(std::uint64_t id, const coordination::Reply& reply);
  void Send(const absl::Cord& message);

  Hub& hub_;
  const coordination::Caller caller_;
  std::uint64_t last_id_ = session::kHeartbeatId;

  // Answers take the hub's lock and then this one, so the hub is never called with it.
  mutable std::mutex mutex_;
  ServerStream* stream_ = nullptr;
  bool registered_ = false;
  std::unordered_map<std::uint64_t, coordination::CallId> pending_;  // By the client's number.
  std::deque<absl::Cord> unread_;
  std::size_t unread_bytes_ = 0;
  std::uint64_t answers_read_ = 0;
};

}  // namespace muster
