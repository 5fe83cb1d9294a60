#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "rpc/client/reconnector.h"

namespace muster {

// A Reconnector whose own thread reads the stream, and tells a handler what happens.
class StreamLink final : public Reconnector {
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

  StreamLink(const std::vector<HostPort>& coordinators, const ClientStream::Options& options,
             Handler& handler)
      : Reconnector(coordinators, /*elected=*/coordinators.size() > 1, options),
        handler_(handler) {}
  ~StreamLink() override { Stop(); }

 private:
  Outcome Attempt() override;
  absl::Status DialAndFollow();
  absl::Status Follow(ClientStream& stream);

  Handler& handler_;
  bool admitted_ = false;  // On the last attempt.
  std::size_t failures_ = 0;
};

}  // namespace muster
