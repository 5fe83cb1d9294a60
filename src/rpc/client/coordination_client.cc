#include "muster/coordination_client.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"
#include "protocol/store/options.h"
#include "rpc/client/coordination_channel.h"

namespace muster {
namespace {

absl::Status CheckNodes(const std::vector<int>& nodes) {
  if (nodes.size() <= kMaxRanks) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(nodes.size(), " nodes are named, and a job has at most ", kMaxRanks));
}

}  // namespace

absl::StatusOr<CoordinationClient> CoordinationClient::Create(Options options) {
  MUSTER_ASSIGN_OR_RETURN(auto channel, CoordinationChannel::Create(std::move(options)));
  return CoordinationClient(std::move(channel));
}

CoordinationClient::CoordinationClient(std::shared_ptr<CoordinationChannel> channel)
    : channel_(std::move(channel)) {}

CoordinationClient::CoordinationClient(CoordinationClient&&) noexcept = default;

CoordinationClient& CoordinationClient::operator=(CoordinationClient&& other) noexcept {
  if (this == &other) return *this;
  if (channel_) channel_->Close();
  channel_ = std::move(other.channel_);
  return *this;
}

CoordinationClient::~CoordinationClient() {
  if (channel_) channel_->Close();
}

absl::Status CoordinationClient::Connect() { return channel_->Connect(); }

absl::Status CoordinationClient::Shutdown() { return channel_->Shutdown(); }

void CoordinationClient::Disconnect() { channel_->Disconnect(); }

absl::Status CoordinationClient::health() const { return channel_->health(); }

std::string CoordinationClient::local_host() const {
  const std::optional<SocketAddress> service = channel_->service();
  if (!service) return "";
  const absl::StatusOr<SocketAddress> local = SourceAddressToward(*service);
  return local.ok() ? local->host_port().host : "";
}

std::string CoordinationClient::service_address() const {
  const std::optional<SocketAddress> service = channel_->service();
  return service ? service->host_port().ToString() : "";
}

Store CoordinationClient::store() const { return {channel_, ""}; }

absl::Status CoordinationClient::Barrier(const std::string& name, absl::Duration timeout,
                                         const std::vector<int>& nodes) const {
  MUSTER_RETURN_IF_ERROR(CheckNodes(nodes));
  if (name.size() > store::kMaxKeyBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the name of barrier ", Quoted(name),
                                                     " is over the limit of ",
                                                     HumanBytes(store::kMaxKeyBytes)));
  }
  return channel_->Barrier(name, std::max(timeout, absl::ZeroDuration()), nodes);
}

absl::StatusOr<std::vector<CoordinationClient::Node>> CoordinationClient::LiveNodes(
    absl::Duration timeout, const std::vector<int>& nodes) const {
  MUSTER_RETURN_IF_ERROR(CheckNodes(nodes));
  const StoreLink::Wait wait = {std::max(timeout, absl::ZeroDuration()), "to ask who is live"};
  MUSTER_ASSIGN_OR_RETURN(const store::Reply reply, channel_->Call(store::LiveRanks{nodes}, wait));
  std::vector<Node> live;
  if (!reply.ranks) return live;
  for (const store::RankInfo& info : *reply.ranks) {
    live.push_back({info.rank, Raw(info.incarnation)});
  }
  return live;
}

}  // namespace muster
