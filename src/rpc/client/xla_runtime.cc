#include "rpc/client/xla_runtime.h"

#include "base/status.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/client/probe.h"
#include "rpc/codec/methods.h"

namespace muster {

absl::StatusOr<HostPort> OpenXlaRuntime(const SocketAddress& coordinator,
                                        const Credential& credential,
                                        const XlaRuntimeOptions& terms) {
  v1::XlaRuntimeRequest request;
  request.set_round(terms.round);
  request.set_ranks(terms.ranks);
  request.set_heartbeat_timeout_micros(absl::ToInt64Microseconds(terms.heartbeat_timeout));
  request.set_registration_timeout_micros(absl::ToInt64Microseconds(terms.registration_timeout));
  request.set_shutdown_timeout_micros(absl::ToInt64Microseconds(terms.shutdown_timeout));

  MUSTER_ASSIGN_OR_RETURN(const std::string bytes,
                          AskOnce(coordinator, kXlaRuntimeMethod, credential,
                                  request.SerializeAsString(), terms.registration_timeout));
  v1::XlaRuntime answer;
  if (!answer.ParseFromString(bytes) || answer.port() - 1 >= UINT16_MAX) {
    return absl::DataLossError("the coordinator's answer is malformed");
  }
  return HostPort{coordinator.host_port().host, static_cast<std::uint16_t>(answer.port())};
}

}  // namespace muster
