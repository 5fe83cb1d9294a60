#include "worker/bootstrap/peer_addresses.h"

#include <vector>

#include "base/status.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "worker/bootstrap/coordinator_search.h"

namespace muster {

absl::StatusOr<PeerAddresses> PeerAddresses::Create(const BootstrapConfig& settings,
                                                    const HostPort& coordinator) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> remote, Resolve(coordinator));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress local, SourceAddressToward(remote.front()));
  const std::string local_host = local.host_port().host;

  PeerAddresses addresses;
  if (!IsOwnAddress(remote.front())) addresses.coordinator_host_ = coordinator.host;
  Listener::Options& listener = addresses.listener_ = settings.listener;
  const std::string& host = listener.host;
  if (host == "0.0.0.0" || host == "::" || host == "[::]") {
    if (listener.advertised_host.empty()) listener.advertised_host = local_host;
  } else if (host.empty() && listener.advertised_host.empty()) {
    const bool others_elsewhere = local.is_loopback() && !settings.placement.single_host &&
                                  ListensOnAllInterfaces(coordinator);
    (others_elsewhere ? listener.advertised_host : listener.host) = local_host;
  }
  return addresses;
}

absl::StatusOr<Listener> PeerAddresses::Listen() const {
  Listener::Options options = listener_;
  if (options.host.empty()) {
    options.host = "::";
    if (absl::StatusOr<Listener> listener = Listener::Bind(options); listener.ok()) return listener;
    options.host = "0.0.0.0";
  }
  absl::StatusOr<Listener> listener = Listener::Bind(options);
  if (listener.ok()) return listener;
  return WithContext(
      listener.status(),
      "the port for peers (see the MUSTER_LISTEN_ and MUSTER_ADVERTISED_ variables)");
}

std::string PeerAddresses::ToDial(const std::string& advertised) const {
  if (coordinator_host_.empty()) return advertised;
  const absl::StatusOr<HostPort> address = HostPort::Parse(advertised);
  if (!address.ok() || !IsLoopbackHost(address->host)) return advertised;
  return HostPort{coordinator_host_, address->port}.ToString();
}

}  // namespace muster
