#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/client/leader_watch.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/client_stream.h"

namespace muster {

// Keeps one stream open to the coordinator, or to whichever of several leads, and dials again
// whenever it drops. It never uses a proxy. Thread-safe.
class StreamLink {
 public:
  // Called on the link's own thread, one call at a time, with no lock held.
  class Handler {
   public:
    virtual ~Handler() = default;
    virtual void OnConnected(const SocketAddress& coordinator) = 0;
    // Returns whether the message admits this client. An error ends the stream.
    virtual absl::StatusOr<bool> OnBytes(const std::string& message) = 0;
    // Also after an attempt that never connected. Returns whether to try again.
    virtual bool OnDisconnected(const absl::Status& why) = 0;
    // Called while there is a stream. Returns when it is next due.
    virtual absl::Time OnTick() = 0;
  };

  StreamLink(std::vector<HostPort> coordinators, ClientStream::Options options, Handler& handler);
  StreamLink(const StreamLink&) = delete;
  StreamLink& operator=(const StreamLink&) = delete;
  ~StreamLink() { Stop(); }

  void Start();
  // Gives what was sent a moment to arrive. The handler is not called once this returns.
  void Stop();

  // On the stream of the last OnConnected(), or not at all.
  void Send(absl::Cord message);
  void Redial();

 private:
  void Run();
  absl::StatusOr<SocketAddress> Target();
  absl::Status Attempt();
  absl::Status Follow(ClientStream& stream);
  bool Publish(ClientStream* stream);
  void OnElected();

  const std::vector<HostPort> coordinators_;
  const ClientStream::Options options_;
  Handler& handler_;
  RetryPause retry_;
  bool admitted_ = false;  // On the last attempt.
  std::size_t failures_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  ClientStream* stream_ = nullptr;
  bool elected_ = false;  // Since this attempt began.
  bool stopping_ = false;
  std::optional<LeaderWatch> watch_;
  std::thread thread_;
};

}  // namespace muster
