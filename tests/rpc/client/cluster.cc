#include "rpc/client/cluster.h"

#include <algorithm>

#include "net/socket.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster::test {

CoordinationClient::Options LongTimeoutOptions(const std::string& address, int rank) {
  return {.address = address,
          .node_id = rank,
          .rpc_timeout = kLong,
          .init_timeout = kLong,
          .shutdown_timeout = kLong,
          .heartbeat_timeout = kLong,
          .shutdown_on_destruction = false};
}

std::string ClosedAddress() {
  // Other tests take ports of 127.0.0.1, so none can come to listen here.
  const UniqueFd listener = ListenTcp({.host = "127.0.0.77"}).value();
  return LocalAddress(listener.get())->host_port().ToString();
}

Cluster::Cluster(const store::Options& options, const std::string& token)
    : ranks_(options.ranks),
      token_(token),
      host_(
          CoordinatorServer::Start({.store_service = {.store = options, .heartbeat_timeout = kLong},
                                    .server = {.token = token}})
              .value()),
      address_(host_->address()) {}

CoordinationClient Cluster::MakeClient(int rank, const Adjust& adjust) const {
  CoordinationClient::Options options = LongTimeoutOptions(address_.ToString(), rank);
  options.token = token_;
  if (adjust) adjust(options);
  return CoordinationClient::Create(std::move(options)).value();
}

void Cluster::ConnectAll(const Adjust& adjust) {
  std::vector<std::future<absl::Status>> connects;
  for (int rank = 0; rank < ranks_; ++rank) {
    clients_.push_back(std::make_unique<CoordinationClient>(MakeClient(rank, adjust)));
    connects.push_back(Async([client = clients_.back().get()] { return client->Connect(); }));
  }
  for (auto& connect : connects) EXPECT_OK(connect.get());
}

bool Cluster::Says(const std::string& wait) const {
  return Eventually([&] { return std::ranges::count(summary().waits, wait) > 0; });
}

}  // namespace muster::test
