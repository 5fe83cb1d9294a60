#include "rpc/client/coordination_channel.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "net/tls.h"
#include "rpc/codec/methods.h"
#include "rpc/grpc/grpc_support.h"

namespace muster {
namespace {

using Options = CoordinationClient::Options;

absl::Status Validate(const Options& options) {
  if (options.node_count < 0 || options.node_count > kMaxRanks) {
    return absl::InvalidArgumentError(
        absl::StrFormat("node_count must be from 0 to %d, not %d", kMaxRanks, options.node_count));
  }
  const int count = options.node_count > 0 ? options.node_count : kMaxRanks;
  if (options.node_id < 0 || options.node_id >= count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("node_id must be from 0 to %d, not %d", count - 1, options.node_id));
  }
  if (options.init_timeout < absl::ZeroDuration()) {
    return absl::InvalidArgumentError("init_timeout must not be negative");
  }
  if (options.max_missed_heartbeats < 1) {
    return absl::InvalidArgumentError("max_missed_heartbeats must be at least 1");
  }
  for (const auto& [name, duration] :
       {std::pair("rpc_timeout", options.rpc_timeout),
        std::pair("shutdown_timeout", options.shutdown_timeout),
        std::pair("heartbeat_timeout", options.heartbeat_timeout),
        std::pair("heartbeat_interval", options.heartbeat_interval.value_or(absl::Seconds(1)))}) {
    if (duration <= absl::ZeroDuration()) {
      return absl::InvalidArgumentError(absl::StrFormat("%s must be more than zero", name));
    }
  }
  return absl::OkStatus();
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

StoreLink::Options LinkOptions(const Options& options, const std::vector<HostPort>& addresses) {
  const absl::Duration timeout = options.heartbeat_interval
                                     ? *options.heartbeat_interval * options.max_missed_heartbeats
                                     : options.heartbeat_timeout;
  return {.addresses = addresses,
          .elected = addresses.size() > 1 + options.other_addresses.size(),
          .stream = {kSessionMethod, options.token, options.compression},
          .rank = options.node_id,
          .one_attempt = options.init_timeout == absl::ZeroDuration(),
          .poll_for_errors = options.poll_for_errors,
          .rpc_timeout = options.rpc_timeout,
          // The service speaks only when spoken to, so there are several beats to a timeout.
          .heartbeat_interval = std::min(options.heartbeat_interval.value_or(timeout), timeout / 4),
          .heartbeat_timeout = timeout,
          .on_failure = options.on_failure,
          .service_name = options.service_name};
}

absl::Status StatusOf(const absl::StatusOr<store::Reply>& reply) {
  return reply.ok() ? reply->status : reply.status();
}

}  // namespace

absl::StatusOr<std::shared_ptr<CoordinationChannel>> CoordinationChannel::Create(Options options) {
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  MUSTER_RETURN_IF_ERROR(Validate(options));
  MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  MUSTER_ASSIGN_OR_RETURN(std::vector<HostPort> addresses, ParseAddresses(options));
  return std::shared_ptr<CoordinationChannel>(
      new CoordinationChannel(std::move(options), std::move(addresses)));
}

CoordinationChannel::CoordinationChannel(Options options, std::vector<HostPort> addresses)
    : options_(std::move(options)), addresses_(std::move(addresses)) {}

absl::StatusOr<std::shared_ptr<StoreLink>> CoordinationChannel::CurrentLink() const {
  const std::lock_guard lock(mutex_);
  if (link_) return link_;
  return absl::FailedPreconditionError("the client is not connected; call Connect() first");
}

absl::Status CoordinationChannel::Connect() {
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (CurrentLink().ok()) return absl::FailedPreconditionError("the client has connected before");
  const auto link = std::make_shared<StoreLink>(LinkOptions(options_, addresses_));
  const auto publish = [this](std::shared_ptr<StoreLink> value) {
    const std::lock_guard lock(mutex_);
    link_ = std::move(value);
  };
  publish(link);  // Now, since `on_failure` may call the client before this returns.
  // After its one attempt, a client waits for the others as long as the service does.
  const absl::Duration timeout = options_.init_timeout == absl::ZeroDuration()
                                     ? absl::InfiniteDuration()
                                     : options_.init_timeout;
  absl::Status status = StatusOf(link->Call(store::Register{.ranks = options_.node_count},
                                            StoreLink::Wait{timeout, "to connect"}));
  if (!status.ok()) {
    publish(nullptr);
    link->Close();
  }
  return status;
}

absl::Status CoordinationChannel::Shutdown() {
  MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<StoreLink> link, CurrentLink());
  const std::lock_guard lifecycle(lifecycle_mutex_);
  if (!shutdown_) {
    shutdown_ = StatusOf(
        link->Call(store::Shutdown{}, StoreLink::Wait{options_.shutdown_timeout, "to shut down"}));
    link->Close();
  }
  return *shutdown_;
}

void CoordinationChannel::Disconnect() {
  const absl::StatusOr<std::shared_ptr<StoreLink>> link = CurrentLink();
  if (!link.ok()) return;
  hung_up_ = true;
  (*link)->Close();
}

void CoordinationChannel::Close() {
  const absl::StatusOr<std::shared_ptr<StoreLink>> connected = CurrentLink();
  if (!connected.ok()) return;
  std::unique_lock lifecycle(lifecycle_mutex_);
  const bool shuts_down =
      options_.shutdown_on_destruction && !shutdown_ && !hung_up_ && health().ok();
  lifecycle.unlock();
  if (const absl::Status status = shuts_down ? Shutdown() : absl::OkStatus(); !status.ok()) {
    LogWarning(
        WithContext(status, absl::StrFormat("rank %d's shutdown", options_.node_id)).message());
  }
  (*connected)->Close();
  (*connected)->AwaitCallback();
}

absl::StatusOr<store::Reply> CoordinationChannel::Call(store::Request request,
                                                       const std::optional<StoreLink::Wait>& wait) {
  MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<StoreLink> link, CurrentLink());
  absl::StatusOr<store::Reply> reply = link->Call(std::move(request), wait);
  MUSTER_RETURN_IF_ERROR(StatusOf(reply));
  return reply;
}

absl::Status CoordinationChannel::Barrier(const std::string& name, absl::Duration timeout,
                                          const std::vector<int>& ranks) {
  MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<StoreLink> link, CurrentLink());
  const std::string title = "barrier " + Quoted(name);
  std::unique_lock lock(mutex_);
  Rounds& rounds = barriers_[name];
  if (std::exchange(rounds.waiting, true)) {
    return absl::FailedPreconditionError("another thread of this process is at " + title);
  }
  store::Barrier request = {name, rounds.next, timeout, ranks, /*replay=*/true};
  lock.unlock();
  const absl::StatusOr<store::Reply> reply =
      link->Call(std::move(request), StoreLink::Wait{timeout, "to reach " + title});
  lock.lock();
  rounds.waiting = false;
  // A call that was withdrawn or turned away has not used its round.
  if (reply.ok() && !absl::IsResourceExhausted(reply->status)) {
    rounds.next = std::min(reply->number, std::numeric_limits<std::int64_t>::max() - 1) + 1;
  }
  return StatusOf(reply);
}

absl::Status CoordinationChannel::health() const {
  const absl::StatusOr<std::shared_ptr<StoreLink>> connected = CurrentLink();
  return connected.ok() ? (*connected)->health() : absl::OkStatus();
}

std::optional<SocketAddress> CoordinationChannel::service() const {
  const absl::StatusOr<std::shared_ptr<StoreLink>> connected = CurrentLink();
  return connected.ok() ? (*connected)->service() : std::nullopt;
}

}  // namespace muster
