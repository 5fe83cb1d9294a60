#include "rpc/client/coordinator_link.h"

#include <optional>
#include <utility>

#include "base/status.h"
#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {

absl::StatusOr<bool> CoordinatorLink::Handler::OnBytes(const std::string& bytes) {
  v1::CoordinatorMessage wire;
  if (!wire.ParseFromString(bytes)) return absl::InternalError("it is malformed");
  MUSTER_ASSIGN_OR_RETURN(const std::optional<CoordinatorMessage> message, Decode(wire));
  if (message) OnMessage(*message);
  return wire.has_register_response();
}

CoordinatorLink::CoordinatorLink(std::vector<HostPort> coordinators, const std::string& token,
                                 Handler& handler)
    : StreamLink(std::move(coordinators), {.method = kParticipateMethod, .token = token}, handler) {
}

void CoordinatorLink::Send(const MemberMessage& message) {
  StreamLink::Send(absl::Cord(Encode(message).SerializeAsString()));
}

}  // namespace muster
