#include "client/xla_runtime.h"

#include <vector>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/time.h"
#include "client/client_stream.h"
#include "muster/v1/coordination.pb.h"
#include "wire/methods.h"

namespace muster {

absl::StatusOr<HostPort> OpenXlaRuntime(const HostPort& coordinator, const std::string& token,
                                        const XlaRuntimeTerms& terms) {
  v1::XlaRuntimeRequest request;
  request.set_round(terms.round);
  request.set_nodes(terms.nodes);
  request.set_heartbeat_timeout_micros(absl::ToInt64Microseconds(terms.heartbeat_timeout));
  request.set_registration_timeout_micros(absl::ToInt64Microseconds(terms.registration_timeout));
  request.set_shutdown_timeout_micros(absl::ToInt64Microseconds(terms.shutdown_timeout));

  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(coordinator));
  ClientStream stream(addresses.front(), {.method = kXlaRuntimeMethod, .token = token});
  const absl::Time deadline = MonotonicNow() + terms.registration_timeout;
  while (MonotonicNow() < deadline) {
    const ClientStream::Event event = stream.Next(WakeBy(deadline));
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (event == ClientStream::Event::kOpened) stream.Send(absl::Cord(request.SerializeAsString()));
    if (event == ClientStream::Event::kEnded) {
      if (!absl::IsUnimplemented(stream.status())) return stream.status();
      return absl::UnimplementedError("the coordinator is too old for this; upgrade it");
    }
    if (event != ClientStream::Event::kMessage) continue;
    v1::XlaRuntime answer;
    if (!answer.ParseFromString(stream.TakeMessage()) || answer.port() - 1 >= UINT16_MAX) {
      return absl::DataLossError("the coordinator's answer is malformed");
    }
    return HostPort{coordinator.host, static_cast<std::uint16_t>(answer.port())};
  }
  return absl::DeadlineExceededError("the coordinator did not answer within " +
                                     HumanDuration(terms.registration_timeout));
}

}  // namespace muster
