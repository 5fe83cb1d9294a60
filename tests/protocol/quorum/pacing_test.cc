#include <algorithm>
#include <cstdint>
#include <utility>

#include "protocol/quorum/quorum_machine.h"
#include "support/status.h"

namespace muster {
namespace {

TEST(PacingTest, TheDeathOfALargeJobTakesFewWritesToASlowDisk) {
  constexpr int kReplicas = 200;
  absl::Time now = absl::UnixEpoch();
  ASSERT_OK_AND_ASSIGN(QuorumMachine machine,
                       QuorumMachine::Create(now, {.expected_replicas = kReplicas}, 1, {}));
  DurableState disk;
  int writes = 0;
  const auto carry = [&](Effects effects) {
    if (!effects.persist) return;
    disk = *std::move(effects.persist);
    ++writes;
    now += absl::Milliseconds(10);
    machine.NoteStored(now);
  };
  const auto idle = [&] { carry(machine.Tick(now += absl::Milliseconds(100))); };

  for (int rank = 0; rank < kReplicas; ++rank) {
    const auto id = static_cast<std::uint64_t>(rank) + 1;
    const RegisterRequest registration = {ReplicaId{rank}, Incarnation{id}, LaunchId{1000 + id},
                                          kReplicas};
    carry(machine.Receive(now, ConnectionId{id}, registration));
    carry(machine.Receive(now, ConnectionId{id},
                          Join{.number = 1, .version = Version{.origin = id}, .total_steps = 9}));
  }
  idle();
  ASSERT_EQ(disk.members.size(), kReplicas);

  idle();
  for (const DurableState::Member& member : DurableState(disk).members) {
    carry(machine.ConfirmExit(now, member.replica, member.launch, /*restarting=*/true));
  }
  idle();
  EXPECT_TRUE(std::ranges::all_of(disk.members, &DurableState::Member::dead));
  EXPECT_EQ(writes, 3);  // The quorum, the death of its one holder, and all the others'.
}

}  // namespace
}  // namespace muster
