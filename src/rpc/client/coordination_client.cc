#include "muster/coordination_client.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"
#include "net/tls.h"
#include "net/token.h"
#include "protocol/store/options.h"
#include "rpc/client/store_link.h"
#include "rpc/stream/fork_check.h"

namespace muster {
namespace {

using Options = CoordinationClient::Options;

absl::Status Validate(const Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckRange("node_count", options.node_count, 0, kMaxRanks));
  const int count = options.node_count > 0 ? options.node_count : kMaxRanks;
  MUSTER_RETURN_IF_ERROR(CheckRange("node_id", options.node_id, 0, count - 1));
  if (options.init_timeout < absl::ZeroDuration()) {
    return absl::InvalidArgumentError("init_timeout must not be negative");
  }
  if (options.max_missed_heartbeats < 1) {
    return absl::InvalidArgumentError("max_missed_heartbeats must be at least 1");
  }
  return CheckTimeouts(
      {{"rpc_timeout", options.rpc_timeout},
       {"shutdown_timeout", options.shutdown_timeout},
       {"heartbeat_timeout", options.heartbeat_timeout},
       {"heartbeat_interval", options.heartbeat_interval.value_or(absl::Seconds(1))}});
}

absl::StatusOr<std::vector<HostPort>> ParseAddresses(const Options& options) {
  absl::StatusOr<std::vector<HostPort>> addresses = ParseAddressList(options.address);
  if (!addresses.ok()) return WithContext(addresses.status(), "address");
  for (const std::string& text : options.other_addresses) {
    const absl::StatusOr<std::vector<HostPort>> more = ParseAddressList(text);
    if (!more.ok()) return WithContext(more.status(), "other_addresses");
    addresses->insert(addresses->end(), more->begin(), more->end());
  }
  return addresses;
}

absl::Status CheckNodes(const std::vector<int>& nodes) {
  if (nodes.size() <= kMaxRanks) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(nodes.size(), " nodes are named, and a job has at most ", kMaxRanks));
}

}  // namespace

absl::StatusOr<CoordinationClient> CoordinationClient::Create(Options options) {
  MUSTER_RETURN_IF_ERROR(CheckNotForked());
  MUSTER_RETURN_IF_ERROR(Validate(options));
  MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken(options.token));
  options.token = token.secret;
  MUSTER_ASSIGN_OR_RETURN(const std::vector<HostPort> addresses, ParseAddresses(options));
  return CoordinationClient(std::make_shared<StoreLink>(std::move(options), addresses));
}

CoordinationClient::CoordinationClient(std::shared_ptr<StoreLink> link) : link_(std::move(link)) {}

CoordinationClient::CoordinationClient(CoordinationClient&&) noexcept = default;

CoordinationClient& CoordinationClient::operator=(CoordinationClient&& other) noexcept {
  if (this == &other) return *this;
  if (link_) link_->Close();
  link_ = std::move(other.link_);
  return *this;
}

CoordinationClient::~CoordinationClient() {
  if (link_) link_->Close();
}

absl::Status CoordinationClient::Connect() { return link_->Connect(); }

absl::Status CoordinationClient::Shutdown() { return link_->Shutdown(); }

void CoordinationClient::Disconnect() { link_->Disconnect(); }

absl::Status CoordinationClient::health() const { return link_->health(); }

std::string CoordinationClient::local_host() const {
  const std::optional<SocketAddress> service = link_->service();
  if (!service) return "";
  const absl::StatusOr<SocketAddress> local = SourceAddressToward(*service);
  return local.ok() ? local->host_port().host : "";
}

std::string CoordinationClient::service_address() const {
  const std::optional<SocketAddress> service = link_->service();
  return service ? service->host_port().ToString() : "";
}

Store CoordinationClient::store() const { return {link_, ""}; }

absl::Status CoordinationClient::Barrier(const std::string& name, absl::Duration timeout,
                                         const std::vector<int>& nodes) const {
  MUSTER_RETURN_IF_ERROR(CheckNodes(nodes));
  if (name.size() > store::kMaxKeyBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the name of barrier ", Quoted(name),
                                                     " is over the limit of ",
                                                     HumanBytes(store::kMaxKeyBytes)));
  }
  return link_->Barrier(name, std::max(timeout, absl::ZeroDuration()), nodes);
}

absl::StatusOr<std::vector<CoordinationClient::Node>> CoordinationClient::LiveNodes(
    absl::Duration timeout, const std::vector<int>& nodes) const {
  MUSTER_RETURN_IF_ERROR(CheckNodes(nodes));
  const StoreLink::Wait wait = {std::max(timeout, absl::ZeroDuration()), "to ask who is live"};
  MUSTER_ASSIGN_OR_RETURN(const store::Reply reply, link_->Call(store::LiveRanks{nodes}, wait));
  std::vector<Node> live;
  if (!reply.ranks) return live;
  for (const store::RankInfo& info : *reply.ranks) {
    live.push_back({info.rank, Raw(info.incarnation)});
  }
  return live;
}

}  // namespace muster
