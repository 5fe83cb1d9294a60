#include <memory>
#include <string>
#include <utility>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/compat/torchft/codec.h"
#include "coordinator/compat/torchft/lighthouse_service.h"
#include "coordinator/compat/torchft/manager_service.h"
#include "coordinator/http/lighthouse_pages.h"
#include "coordinator/server/port.h"
#include "muster/torchft.h"
#include "net/certificates.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "net/token.h"

namespace muster::torchft {
namespace {

struct Bound {
  UniqueFd listener;
  std::string uri;
};

absl::StatusOr<Bound> Bind(const std::string& text, const std::string& hostname) {
  const absl::StatusOr<HostPort> address = HostPort::Parse(text);
  if (!address.ok()) return WithContext(address.status(), "bind");
  // "[::]" is torchft's default, also where there is no IPv6.
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, address->host == "::" ? ListenEverywhere(address->port)
                                                                   : ListenTcp(*address));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener.get()));
  const std::string host =
      hostname.starts_with('[') ? hostname.substr(1, hostname.size() - 2) : hostname;
  return Bound{std::move(listener), "http://" + HostPort{host, bound.host_port().port}.ToString()};
}

absl::Status Validate(const LighthouseServer::Options& options) {
  if (options.min_replicas < 0)
    return absl::InvalidArgumentError("min_replicas must not be negative");
  if (options.join_timeout < absl::ZeroDuration())
    return absl::InvalidArgumentError("join_timeout must not be negative");
  return CheckTimeouts({{"heartbeat_timeout", options.heartbeat_timeout}});
}

absl::Status Validate(const ManagerServer::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckRange("world_size", options.world_size, 1, kMaxRanks));
  if (options.replica_id.size() > LighthouseMachine::kMaxIdBytes) {
    return absl::InvalidArgumentError("replica_id is over the limit of " +
                                      HumanBytes(LighthouseMachine::kMaxIdBytes));
  }
  if (options.heartbeat_interval >= absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError("heartbeat_interval must not be negative");
}

}  // namespace

class LighthouseServer::Impl {
 public:
  std::string address;
  std::unique_ptr<Port> port;
};

absl::StatusOr<LighthouseServer> LighthouseServer::Start(const Options& options) {
  MUSTER_RETURN_IF_ERROR(Validate(options));
  MUSTER_ASSIGN_OR_RETURN(std::vector<Cidr> ranges,
                          options.allow.empty() ? TorchftRanges() : ParseRanges(options.allow));
  MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken(options.token));
  MUSTER_ASSIGN_OR_RETURN(Bound bound, Bind(options.bind, OwnHostName()));
  const auto service = std::make_shared<LighthouseService>(
      LighthouseRules{options.min_replicas, options.join_timeout, options.heartbeat_timeout},
      nullptr);
  const auto admitted = [](const SocketAddress& /*peer*/) { return true; };  // By the port.
  const Port::Services services = {{service}, LighthousePages(*service, token.secret, admitted)};
  const Port::Options wanted = {.audience = Port::Audience::kAllowed,
                                .allow = std::make_shared<AllowList>(std::move(ranges), true),
                                .max_message_bytes = kMaxRequestBytes,
                                .allowed_silence = options.heartbeat_timeout,
                                .tls = ServerTls{IdentityOf(token.secret)}};
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Port> port,
                          Port::Open(std::move(bound.listener), wanted, services));
  return LighthouseServer(std::make_unique<Impl>(Impl{bound.uri, std::move(port)}));
}

LighthouseServer::LighthouseServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
LighthouseServer::LighthouseServer(LighthouseServer&&) noexcept = default;
LighthouseServer& LighthouseServer::operator=(LighthouseServer&&) noexcept = default;
LighthouseServer::~LighthouseServer() = default;

const std::string& LighthouseServer::address() const { return impl_->address; }

class ManagerServer::Impl {
 public:
  std::string address;
  std::unique_ptr<Port> port;
};

absl::StatusOr<ManagerServer> ManagerServer::Start(const Options& options) {
  MUSTER_RETURN_IF_ERROR(Validate(options));
  MUSTER_ASSIGN_OR_RETURN(HostPort lighthouse_address, ParseUri(options.lighthouse_address));
  MUSTER_ASSIGN_OR_RETURN(std::vector<Cidr> ranges, TorchftRanges());
  // Otherwise the job would fail only when another replica first heals from this one.
  if (ranges.empty() && !IsOwnHost(lighthouse_address).value_or(true)) {
    return absl::InvalidArgumentError(
        "the Lighthouse is on another host, and torchft's clients cannot prove a token; set "
        "MUSTER_TORCHFT_ALLOW to a range that holds the job's hosts, on all of them");
  }
  MUSTER_ASSIGN_OR_RETURN(Bound bound, Bind(options.bind, options.hostname));
  const auto lighthouse = std::make_shared<UnaryClient>(std::move(lighthouse_address));
  MUSTER_RETURN_IF_ERROR(
      WithContext(lighthouse->Connect(options.connect_timeout), "the Lighthouse"));
  const auto service = std::make_shared<ManagerService>(options, bound.uri, lighthouse);
  const Port::Options wanted = {.audience = Port::Audience::kAllowed,
                                .allow = std::make_shared<AllowList>(std::move(ranges), true),
                                .max_message_bytes = kMaxRequestBytes};
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Port> port,
                          Port::Open(std::move(bound.listener), wanted, {{service}}));
  return ManagerServer(std::make_unique<Impl>(Impl{bound.uri, std::move(port)}));
}

ManagerServer::ManagerServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
ManagerServer::ManagerServer(ManagerServer&&) noexcept = default;
ManagerServer& ManagerServer::operator=(ManagerServer&&) noexcept = default;
ManagerServer::~ManagerServer() = default;

const std::string& ManagerServer::address() const { return impl_->address; }

}  // namespace muster::torchft
