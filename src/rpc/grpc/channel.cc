#include "rpc/grpc/channel.h"

#include <string>

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "net/fork_guard.h"
#include "rpc/grpc/grpc_support.h"

namespace muster {

std::shared_ptr<grpc::Channel> ChannelTo(const SocketAddress& address,
                                         const std::optional<ClientTls>& tls) {
  constexpr int kMaxMessageBytes = 512 << 20;
  PrepareGrpc();
  MarkUninheritedTo(address);
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kFixedWindowBytes);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // No server of ours compresses, and gRPC would unpack an answer of any size.
  arguments.SetInt(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  if (tls) {
    arguments.SetSslTargetNameOverride(
        tls->server_name.empty() ? HostPort{address.name(), address.host_port().port}.ToString()
                                 : tls->server_name);
  }
  const auto credentials =
      tls ? grpc::SslCredentials({tls->authority, tls->identity.key, tls->identity.chain})
          : grpc::InsecureChannelCredentials();
  const std::string host_port = address.host_port().ToString();
  return grpc::CreateCustomChannel((host_port.starts_with('[') ? "ipv6:" : "ipv4:") + host_port,
                                   credentials, arguments);
}

}  // namespace muster
