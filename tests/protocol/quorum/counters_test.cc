
#include <variant>

#include "base/limits.h"
#include "protocol/quorum/quorum_machine.h"
#include "support/status.h"

namespace muster {
namespace {

constexpr absl::Time kNow = absl::UnixEpoch();

TEST(CountersTest, TheSuccessorOfTheHighestAdmissionGetsOneThatItCanReport) {
  QuorumMachine machine = QuorumMachine::Create(kNow, {}, 1, {}).value();
  const RegisterRequest first = {.incarnation = Incarnation{1}, .admission = kMaxCounter};
  ASSERT_FALSE(machine.Receive(kNow, ConnectionId{1}, first).send.empty());
  const Effects effects =
      machine.Receive(kNow, ConnectionId{2}, RegisterRequest{.incarnation = Incarnation{2}});
  EXPECT_EQ(std::get<RegisterResponse>(effects.send.front().second).admission, kMaxCounter);
}

TEST(CountersTest, AMemberThatWasStoredWithoutAnAdmissionGetsOne) {
  const DurableState stored = {1, QuorumHeader{QuorumId{1}}, {{.incarnation = Incarnation{1}}}};
  QuorumMachine machine = QuorumMachine::Create(kNow, {}, 1, stored).value();
  const Effects effects =
      machine.Receive(kNow, ConnectionId{1}, RegisterRequest{.incarnation = Incarnation{1}});
  EXPECT_EQ(std::get<RegisterResponse>(effects.send.front().second).admission, 1);
}

TEST(CountersTest, NoQuorumFollowsThatOfTheHighestId) {
  const QuorumHeader last = {QuorumId{kMaxCounter}, 1, {.origin = 5}, 9};
  QuorumMachine machine = QuorumMachine::Create(kNow, {}, 2, {}).value();
  const RegisterRequest registration = {.incarnation = Incarnation{1}, .last_quorum = last};
  ASSERT_TRUE(machine.Receive(kNow, ConnectionId{1}, registration).persist);
  const Join join = {.number = 1, .version = last.base, .total_steps = 9, .last_quorum = last.id};
  const Effects effects = machine.Receive(kNow, ConnectionId{1}, join);
  ASSERT_TRUE(effects.persist);
  EXPECT_EQ(effects.persist->quorum, last);
  EXPECT_THAT(effects.persist->failure,
              test::StatusIs(absl::StatusCode::kDataLoss, testing::HasSubstr("highest id")));
}

}  // namespace
}  // namespace muster
