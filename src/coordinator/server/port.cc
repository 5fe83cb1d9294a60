#include "coordinator/server/port.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include <absl/strings/str_format.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/http/http_server.h"
#include "coordinator/server/protocol_mux.h"
#include "net/socket.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/grpc_support.h"

namespace muster {
namespace {

constexpr absl::Duration kTimeToDrain = absl::Seconds(2);
// Enough for all the workers of a few nodes that were left out, which start together.
constexpr int kRefusalsExplainedPerSecond = 128;
constexpr absl::Duration kTimeForStrangers = absl::Seconds(2);

void SetLimits(grpc::ServerBuilder& builder, const Port::Options& options) {
  const auto set = [&](const char* name, absl::Duration time) {
    const std::int64_t most = std::numeric_limits<int>::max();
    builder.AddChannelArgument(name,
                               static_cast<int>(std::min(absl::ToInt64Milliseconds(time), most)));
  };
  builder.SetMaxReceiveMessageSize(options.max_message_bytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, Port::kMostCallsOfOneConnection);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kFixedWindowBytes);
  set(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, absl::Minutes(1));
  set(GRPC_ARG_MAX_CONNECTION_IDLE_MS, options.longest_idle);
  // The kernel's keepalive serves instead. gRPC's sets a timer anew for each read, which in
  // Debian's build takes time in proportion to the number of connections.
  set(GRPC_ARG_KEEPALIVE_TIME_MS, absl::InfiniteDuration());
  // torchft's clients ping once a minute, with or without a call, which gRPC would take for abuse.
  set(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, absl::Seconds(1));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
}

// A server for each protocol.
class ServerSet {
 public:
  // `options` must outlive it. `streams` may be null.
  ServerSet(const Port::Options& options, Port::Services services,
            std::unique_ptr<StreamServer> streams,
            void (*set_limits)(grpc::ServerBuilder&, const Port::Options&))
      : services_(std::move(services.rpc)),
        tls_(options.tls ? &*options.tls : nullptr),
        streams_(std::move(streams)) {
    grpc::ServerBuilder builder;
    set_limits(builder, options);
    const auto accept = [&](std::shared_ptr<grpc::ServerCredentials> credentials) {
      return builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          std::move(credentials));
    };
    plain_ = accept(grpc::InsecureServerCredentials());
    if (options.tls) secure_ = accept(CredentialsOf(*options.tls));
    for (const auto& service : services_) service->Register(builder);
    server_ = builder.BuildAndStart();
    for (const auto& service : services_) service->Start();
    if (services.http) http_.emplace(services.http);
  }
  ServerSet(const ServerSet&) = delete;
  ServerSet& operator=(const ServerSet&) = delete;

  ~ServerSet() {
    http_.reset();
    const absl::Time deadline = MonotonicNow() + kTimeToDrain;
    if (streams_) streams_->Drain(deadline);
    for (const auto& service : services_) service->Drain(deadline);
    streams_.reset();
    server_->Shutdown(std::chrono::system_clock::now());
    for (const auto& service : services_) service->Stop();
  }

  bool has_http() const { return http_.has_value(); }
  bool has_streams() const { return streams_ != nullptr; }

  void Serve(int listener, UniqueFd fd, const SocketAddress& peer, ProtocolMux::Protocol protocol) {
    using Kind = ProtocolMux::Kind;
    if (protocol.kind == Kind::kStream) return streams_->Serve(std::move(fd), peer, protocol.tls);
    if (protocol.kind == Kind::kHttp) {
      return http_->Serve(std::move(fd), peer, protocol.tls ? tls_ : nullptr);
    }
    for (const auto& service : services_) service->OnConnection(fd.get(), peer);
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.listener_fd = listener;
    connection.fd = fd.Release();
    (protocol.tls ? secure_ : plain_)->HandleNewConnection(&connection);
  }

 private:
  // The services check a client's certificate, since a failed handshake could not tell it why.
  static std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const ServerTls& tls) {
    grpc::SslServerCredentialsOptions options(
        tls.client_authority.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                     : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_BUT_DONT_VERIFY);
    options.pem_key_cert_pairs.push_back({tls.identity.key, tls.identity.chain});
    return grpc::SslServerCredentials(options);
  }

  std::vector<std::shared_ptr<RpcService>> services_;
  const ServerTls* tls_;
  std::unique_ptr<StreamServer> streams_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> plain_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> secure_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<HttpServer> http_;
};

std::string OutsideAllow(const SocketAddress& peer, Port::Audience audience) {
  return absl::StrFormat(
      "refused a connection from %s, which is outside --allow%s", peer.host_port().host,
      audience == Port::Audience::kAllowed
          ? " and MUSTER_TORCHFT_ALLOW; set that to a range that holds the job's hosts, on all of "
            "them"
          : "");
}

// A stranger is told why it is refused by a server of its own, since gRPC's limits hold for a whole
// server. This one takes in no message, and hangs up soon.
void SetStrangersLimits(grpc::ServerBuilder& builder, const Port::Options& /*options*/) {
  builder.SetMaxReceiveMessageSize(0);
  for (const char* limit : {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, GRPC_ARG_MAX_CONNECTION_AGE_MS,
                            GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS}) {
    builder.AddChannelArgument(limit,
                               static_cast<int>(absl::ToInt64Milliseconds(kTimeForStrangers)));
  }
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 8);
}

Port::Services StrangersServices(Port::Audience audience) {
  Port::Services services = Port::Refusing(
      [audience](const SocketAddress& peer) {
        return absl::PermissionDeniedError(OutsideAllow(peer, audience));
      },
      [audience](const HttpRequest& request) {
        return HttpResponse{403, OutsideAllow(request.peer, audience) + "\n"};
      });
  services.streams->time_to_open = kTimeForStrangers;
  return services;
}

class MuxedPort final : public Port {
 public:
  MuxedPort(UniqueFd listener, ProtocolMux::Waits waits, Options options, Services services,
            std::unique_ptr<StreamServer> streams)
      : options_(std::move(options)),
        listener_fd_(listener.get()),
        servers_(options_, std::move(services), std::move(streams), SetLimits),
        mux_(std::move(listener), std::move(waits),
             {servers_.has_http(), servers_.has_streams(), options_.tls.has_value(),
              std::bind_front(&MuxedPort::Opens, this), std::bind_front(&MuxedPort::Serve, this)}) {
    const absl::StatusOr<SocketAddress> bound = LocalAddress(listener_fd_);
    if (options_.listing && bound.ok()) listing_.emplace(*options_.listing, *bound);
  }

 private:
  bool Admits(const SocketAddress& peer) const {
    return options_.audience == Audience::kAll ||
           (options_.audience == Audience::kLoopbackAndAllowed && peer.is_loopback()) ||
           (options_.allow && options_.allow->Admits(peer));
  }

  bool Opens(int socket, const SocketAddress& peer) {
    if (options_.allow) options_.allow->Note(socket, peer);
    if (Admits(peer)) return true;
    // Once, so that a scanner cannot fill the log.
    (std::exchange(warned_, true) ? LogDebug : LogWarning)(OutsideAllow(peer, options_.audience));
    const absl::Time now = MonotonicNow();
    if (now >= second_began_ + absl::Seconds(1)) {
      second_began_ = now;
      explained_ = 0;
    }
    return ++explained_ <= kRefusalsExplainedPerSecond;
  }

  void Serve(UniqueFd fd, const SocketAddress& peer, ProtocolMux::Protocol protocol) {
    CloseIfUnreachable(fd.get(), options_.allowed_silence);
    if (Admits(peer)) return servers_.Serve(listener_fd_, std::move(fd), peer, protocol);
    if (!reject_server_) {
      Services services = StrangersServices(options_.audience);
      auto streams = StreamServer::Start(*std::move(services.streams), options_.tls);
      if (!streams.ok()) return;
      reject_server_.emplace(options_, std::move(services), *std::move(streams),
                             SetStrangersLimits);
    }
    reject_server_->Serve(listener_fd_, std::move(fd), peer, protocol);
  }

  const Options options_;
  const int listener_fd_;
  ServerSet servers_;

  // For the mux's thread.
  bool warned_ = false;
  absl::Time second_began_;
  int explained_ = 0;
  std::optional<ServerSet> reject_server_;

  // Last, so that they stop first. The listing must not outlast the listener.
  ProtocolMux mux_;
  std::optional<JobListing> listing_;
};

}  // namespace

Port::Services Port::Refusing(const std::function<absl::Status(const SocketAddress& peer)>& why,
                              HttpHandler http) {
  const auto rpc = std::make_shared<RpcService>();
  rpc->AddMethod({.admit = [why](ServerCall& call) { return why(call.peer()); }});
  const auto refuse = [why](const StreamRequest& request) { return why(request.peer); };
  return {{rpc}, std::move(http), StreamService{{{.admit = refuse}}}};
}

absl::StatusOr<std::unique_ptr<Port>> Port::Open(UniqueFd listener, Options options,
                                                 Services services) {
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  PrepareGrpc();
  MUSTER_ASSIGN_OR_RETURN(ProtocolMux::Waits waits, ProtocolMux::Waits::Create());
  std::unique_ptr<StreamServer> streams;
  if (services.streams) {
    MUSTER_ASSIGN_OR_RETURN(streams,
                            StreamServer::Start(*std::move(services.streams), options.tls));
  }
  return std::make_unique<MuxedPort>(std::move(listener), std::move(waits), std::move(options),
                                     std::move(services), std::move(streams));
}

}  // namespace muster
