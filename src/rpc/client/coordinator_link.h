#pragma once

#include <string>
#include <vector>

#include "protocol/quorum/messages.h"
#include "rpc/client/stream_link.h"

namespace muster {

// A StreamLink that carries the step protocol.
class CoordinatorLink : public StreamLink {
 public:
  class Handler : public StreamLink::Handler {
   public:
    virtual void OnMessage(const CoordinatorMessage& message) = 0;

   private:
    absl::StatusOr<bool> OnBytes(const std::string& bytes) final;
  };

  CoordinatorLink(std::vector<HostPort> coordinators, const std::string& token, Handler& handler);

  void Send(const MemberMessage& message);
};

}  // namespace muster
