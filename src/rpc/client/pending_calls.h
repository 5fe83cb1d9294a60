#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include <absl/status/statusor.h>

#include "rpc/codec/session.h"
#include "rpc/stream/client_stream.h"

namespace muster {

// The client's half of a session: the calls that have no answer yet, kept so that a new stream can
// repeat them. Not thread-safe.
class PendingCalls {
 public:
  struct Waiter {
    // An error here is the client's own; the service's are in the reply.
    std::optional<absl::StatusOr<store::Reply>> outcome;
    std::condition_variable settled;
  };

  // Says hello to the service on `stream` and repeats the calls. Later ones go there too, until
  // Detach().
  void Attach(ClientStream& stream, const session::Hello& hello);
  void Detach() { stream_ = nullptr; }
  ClientStream* stream() const { return stream_; }

  // Returns the call's number. `waiter` may be null, and must live until it is settled or released.
  std::uint64_t Post(store::Request request, Waiter* waiter);
  void Heartbeat();
  void Leave();

  // Asks the service to end the call. It still gets an answer.
  void Abandon(std::uint64_t id);
  // Nobody waits for it any more.
  void Release(std::uint64_t id);

  // Returns whether somebody waited for it.
  bool Settle(session::Answer answer);
  // Gives `error` to all who wait, and abandons their calls.
  void Refuse(const absl::Status& error);

  bool has_waiters() const { return waiters_ > 0; }

 private:
  struct Entry {
    session::Messages messages;
    Waiter* waiter = nullptr;
  };

  session::Messages Send(session::Call call);
  void Wake(Entry& entry, absl::StatusOr<store::Reply> outcome);

  ClientStream* stream_ = nullptr;
  std::map<std::uint64_t, Entry> calls_;
  std::set<std::uint64_t> writes_;  // Those of `calls_`.
  std::uint64_t last_id_ = session::kHeartbeatId;
  std::uint64_t answers_read_ = 0;
  int waiters_ = 0;
};

}  // namespace muster
