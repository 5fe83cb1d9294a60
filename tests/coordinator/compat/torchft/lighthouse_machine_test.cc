#include "coordinator/compat/torchft/lighthouse_machine.h"

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "support/status.h"

namespace muster::torchft {
namespace {

using Ids = std::vector<std::string>;
using test::StatusIs;
using testing::HasSubstr;

absl::Time At(int seconds) { return absl::FromUnixSeconds(seconds); }

// The rules as they are stated, worked out afresh each time.
struct Model {
  struct Replica {
    int heard = -100;
    std::set<int> connections;
    std::optional<QuorumMember> request;
    int requested = 0;
  };

  std::optional<Ids> Decide(int now) {
    Ids present;
    int alive = 0;
    int earliest = now;
    bool shrink = false;
    for (auto& [id, replica] : replicas) {
      if (now - replica.heard >= 10) replica.connections.clear();
      if (replica.connections.empty()) continue;
      ++alive;
      if (!replica.request) continue;
      present.push_back(id);
      earliest = std::min(earliest, replica.requested);
      shrink |= replica.request->shrink_only;
    }
    const auto count = static_cast<int>(present.size());
    const bool fast = !previous.empty() && std::ranges::includes(present, previous);
    const bool slow = count >= 2 && 2 * count > alive && (count == alive || now - earliest >= 4);
    if (shrink && !previous.empty()) {
      std::erase_if(present, [&](const auto& id) { return std::ranges::count(previous, id) == 0; });
    }
    if (!(fast || slow) || present.empty()) return std::nullopt;

    bool changed = present != previous;
    for (const std::string& id : present)
      changed |= std::exchange(replicas[id].request, std::nullopt)->commit_failures > 0;
    for (auto& [id, replica] : replicas) replica.requested = now;
    quorum_id += changed ? 1 : 0;
    return previous = present;
  }

  std::map<std::string, Replica> replicas;
  Ids previous;
  std::int64_t quorum_id = 0;
};

void ActAtRandom(std::mt19937& random, int now, LighthouseMachine& machine, Model& model) {
  const std::string id(1, static_cast<char>('a' + (random() % 5)));
  const int connection = static_cast<int>(1 + (random() % 6));
  const auto action = random() % 10;
  Model::Replica& replica = model.replicas[id];
  if (action == 0) {
    machine.Close(connection);
    for (auto& [name, each] : model.replicas) each.connections.erase(connection);
  } else if (action == 1) {
    machine.Withdraw(id);
    replica.request.reset();
  } else if (action < 8) {
    ASSERT_OK(machine.Hear(At(now), id, connection));
    replica.heard = now;
    replica.connections.insert(connection);
    if (action < 4) return;
    replica.request = {.replica_id = id,
                       .shrink_only = random() % 6 == 0,
                       .commit_failures = random() % 8 == 0 ? 1 : 0};
    replica.requested = now;
    ASSERT_OK(machine.Request(At(now), *replica.request));
  }
}

TEST(LighthouseMachineTest, ItsRunningCountsDecideAsTheRulesDoAndItWakesWhenTheyWould) {
  int quorums = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    LighthouseMachine machine({2, absl::Seconds(4), absl::Seconds(10)}, {});
    Model model;
    for (int now = 0, step = 0; step < 300; ++step) {
      const bool waits = random() % 2 == 0;
      now += waits ? 1 : 0;
      const bool due = At(now) >= machine.wake_at();
      if (!waits) ActAtRandom(random, now, machine, model);

      const std::optional<Ids> expected = model.Decide(now);
      const auto quorum = machine.Decide(At(now));
      ASSERT_EQ(quorum != nullptr, expected.has_value()) << "seed " << seed << ", step " << step;
      ASSERT_FALSE(machine.Reason().empty());
      if (!quorum) continue;
      ++quorums;
      Ids ids;
      for (const QuorumMember& member : quorum->participants) ids.push_back(member.replica_id);
      ASSERT_EQ(std::pair(ids, quorum->quorum_id), std::pair(*expected, model.quorum_id)) << seed;
      ASSERT_TRUE(due || !waits) << "seed " << seed << " would have slept through step " << step;
    }
  }
  EXPECT_GT(quorums, 1000);
}

TEST(LighthouseMachineTest, ForgetsTheDead) {
  LighthouseMachine machine({}, {});
  for (int i = 0; i < 1000; ++i) ASSERT_OK(machine.Hear(At(i), std::to_string(i), 1 + (i % 2)));
  machine.Decide(At(999));
  EXPECT_EQ(machine.known_replicas(), 5);
  EXPECT_THAT(machine.Close(1), testing::ElementsAre("996", "998"));
  EXPECT_EQ(machine.known_replicas(), 3);
}

TEST(LighthouseMachineTest, SaysForWhomItWaits) {
  LighthouseMachine machine({}, {});
  for (const char* id : {"a", "b\n", "c"}) ASSERT_OK(machine.Hear(At(0), id, 0));
  for (const char* id : {"a", "c"}) ASSERT_OK(machine.Request(At(0), {id}));
  ASSERT_EQ(machine.Decide(At(1)), nullptr);
  EXPECT_THAT(machine.Reason(),
              testing::AllOf(HasSubstr("2 of the 3"), HasSubstr("for \"b\\x0a\"")));
  ASSERT_EQ(machine.Decide(At(5)), nullptr);
  EXPECT_THAT(machine.Reason(), HasSubstr("2 more have, but sent no heartbeat for 5s"));
}

TEST(LighthouseMachineTest, ItsLimitsRefuseAndAreNamed) {
  LighthouseMachine machine({}, {});
  EXPECT_THAT(machine.Hear(At(0), std::string(1025, 'x'), 0),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("1 KiB")));
  for (std::size_t i = 0; i < LighthouseMachine::kMaxReplicas; ++i) {
    ASSERT_OK(machine.Hear(At(0), std::to_string(i), 0));
  }
  EXPECT_THAT(machine.Hear(At(0), "more", 0),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("131072")));
  EXPECT_THAT(
      machine.Request(At(0), {.replica_id = "0",
                              .data = std::string(LighthouseMachine::kMaxWaitingBytes, ' ')}),
      StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("256 MiB")));
  const std::string half(LighthouseMachine::kMaxWaitingBytes / 2, ' ');
  EXPECT_THAT(
      machine.Request(At(0),
                      {.replica_id = "0", .reconfigure_handles = {half}, .unknown_fields = half}),
      StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("256 MiB")));
}

}  // namespace
}  // namespace muster::torchft
