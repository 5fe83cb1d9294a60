// gRPC's health check, asked by a stock gRPC client.

#include <gmock/gmock.h>

#include "coordinator/server/coordinator_daemon.h"
#include "net/socket.h"
#include "raw_client.h"
#include "support/status.h"

namespace muster::test {
namespace {

RawResult Check(const CoordinatorDaemon& daemon_options) {
  const auto channel = ChannelTo("ipv4:" + daemon_options.address().ToString());
  return RawCall(channel, "/grpc.health.v1.Health/Check", "").Wait();
}

TEST(HealthTest, ALeaderServesAndAStandbyDoesNotAndNeitherAsksForTheToken) {
  CoordinatorDaemon::Options options = {.on_log = [](bool, const std::string&) {}};
  options.coordinator.server.token = "secret";
  ASSERT_OK_AND_ASSIGN(const auto leader,
                       CoordinatorDaemon::Start(ListenTcp({"127.0.0.1"}).value(), options));
  EXPECT_EQ(Check(*leader).response.number(1), 1);

  options.etcd.members = {leader->address()};  // Which is no etcd, so it is never elected.
  ASSERT_OK_AND_ASSIGN(const auto standby,
                       CoordinatorDaemon::Start(ListenTcp({"127.0.0.1"}).value(), options));
  EXPECT_EQ(Check(*standby).response.number(1), 2);
}

}  // namespace
}  // namespace muster::test
