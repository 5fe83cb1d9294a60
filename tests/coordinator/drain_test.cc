#include "coordinator/core/drain.h"

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "support/status.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

absl::StatusOr<std::vector<ReplicaId>> DrainHost(const std::string& typed) {
  std::vector<agents::NodeStatus> hosts;
  for (const char* name : {"gpu-0.east", "gpu-1.east", "gpu-1.west", "gpu-3", "gpu-3.west"}) {
    const int node = static_cast<int>(hosts.size());
    hosts.push_back({node, name, agents::NodeState::kPresent, ReplicaId{node}, /*workers=*/1});
  }
  const auto chosen = ChooseReplicas({.hosts = {typed}}, JobStatus(), hosts, /*min_replicas=*/0);
  if (!chosen.ok()) return chosen.status();
  return chosen->replicas;
}

TEST(DrainTest, OfAReplicaOnSeveralHostsARankMeansAllAndAHostOnlyItself) {
  std::vector<agents::NodeStatus> hosts;
  for (const int node : {0, 1, 2, 3}) {
    hosts.push_back({node, "", agents::NodeState::kPresent, ReplicaId{2 * node}, /*workers=*/2});
  }
  const JobStatus job = {.ranks_per_replica = 4};
  const ChosenReplicas by_rank = ChooseReplicas({.ranks = {ReplicaId{7}}}, job, hosts, 0).value();
  EXPECT_THAT(by_rank.replicas, ElementsAre(ReplicaId{4}));
  EXPECT_THAT(by_rank.nodes, ElementsAre(2, 3));
  const ChosenReplicas by_node = ChooseReplicas({.nodes = {3}}, job, hosts, 0).value();
  EXPECT_THAT(by_node.replicas, ElementsAre(ReplicaId{4}));
  EXPECT_THAT(by_node.nodes, ElementsAre(3));
}

TEST(DrainTest, AHostIsFoundWithOrWithoutItsDomain) {
  EXPECT_THAT(DrainHost("GPU-0").value(), ElementsAre(ReplicaId{0}));
  EXPECT_THAT(DrainHost("gpu-3.east").value(), ElementsAre(ReplicaId{3}));
  EXPECT_THAT(DrainHost("gpu-0.west").status(), StatusIs(absl::StatusCode::kNotFound, testing::_));
}

TEST(DrainTest, AWholeNameWinsAndAnAmbiguousOneIsRefused) {
  EXPECT_THAT(DrainHost("gpu-3").value(), ElementsAre(ReplicaId{3}));
  EXPECT_THAT(DrainHost("gpu-1").status(),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("give the whole name")));
}

}  // namespace
}  // namespace muster::test
