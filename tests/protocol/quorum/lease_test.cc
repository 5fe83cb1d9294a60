#include <variant>

#include <gtest/gtest.h>

#include "protocol/quorum/quorum_machine.h"

namespace muster {
namespace {

TEST(LeaseTest, ACoordinatorWithoutItsRecordRenewsNoneUntilAllHaveReported) {
  const absl::Time now = absl::FromUnixSeconds(100);
  const QuorumOptions options = {.expected_replicas = 2, .rollback_after = absl::Minutes(1)};
  QuorumMachine machine = QuorumMachine::Create(now, options, 1, {}).value();
  const auto report = [&](int rank) {
    const RegisterRequest registration = {.replica = ReplicaId{rank},
                                          .incarnation = Incarnation(rank + 1),
                                          .world_size = 2,
                                          .last_quorum = QuorumHeader{QuorumId{7}}};
    ASSERT_FALSE(machine.Receive(now, ConnectionId(rank + 1), registration).send.empty());
  };
  const auto renews = [&] {
    const Effects effects = machine.Receive(now, ConnectionId{1}, Heartbeat{now});
    return std::get<HeartbeatAck>(effects.send.back().second).sent_at == now;
  };

  report(0);
  EXPECT_FALSE(renews());
  report(1);
  EXPECT_TRUE(renews());
}

}  // namespace
}  // namespace muster
