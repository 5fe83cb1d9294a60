#include "collective/algorithms/cost_model.h"

#include <cstddef>
#include <tuple>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "collective/algorithms/topology.h"

namespace muster {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

Topology Cluster(int hosts, int ranks_per_host) {
  return {.ranks = hosts * ranks_per_host,
          .link_kind = LinkKind::kNetwork,
          .hosts = hosts,
          .largest_host = ranks_per_host};
}

Algorithm ForAllreduce(const Topology& topology, std::size_t bytes, bool any_order = false) {
  return Choose(topology, {Operation::kAllreduce, bytes, any_order}, Algorithm::kAuto);
}

TEST(CostModelTest, AFewRanksTakeOneRoundForLittleAndScatterMuch) {
  EXPECT_EQ(ForAllreduce({.ranks = 4}, 8), Algorithm::kDirect);
  EXPECT_EQ(ForAllreduce({.ranks = 4}, 64 * kMiB), Algorithm::kScatter);
  EXPECT_EQ(ForAllreduce(Cluster(4, 1), kMiB), Algorithm::kScatter);
}

TEST(CostModelTest, ARingFillsANetwork) {
  EXPECT_EQ(ForAllreduce(Cluster(4, 1), 64 * kMiB), Algorithm::kRing);
}

TEST(CostModelTest, RanksThatShareProcessorsSendTheFewestFrames) {
  EXPECT_EQ(
      ForAllreduce({.ranks = 4, .link_kind = LinkKind::kLoopback, .hosts = 4, .crowding = 2}, 8),
      Algorithm::kStar);
}

TEST(CostModelTest, ManyRanksTakeLogarithmicRoundsForLittleAndARingForMuch) {
  EXPECT_EQ(ForAllreduce(Cluster(1024, 1), 8), Algorithm::kLog);
  EXPECT_EQ(ForAllreduce(Cluster(1024, 1), 64 << 10), Algorithm::kLogScatter);
  EXPECT_EQ(ForAllreduce(Cluster(1024, 1), 1024 * kMiB), Algorithm::kRing);
}

TEST(CostModelTest, TreesAndHostsAreUsedOnlyWhereAnyOrderWillDo) {
  EXPECT_EQ(ForAllreduce(Cluster(100'000, 1), 48, true), Algorithm::kTree);
  EXPECT_EQ(ForAllreduce(Cluster(128, 8), kMiB, true), Algorithm::kPerHost);
  for (const Algorithm algorithm : {Algorithm::kTree, Algorithm::kPerHost, Algorithm::kHalving}) {
    EXPECT_NE(Choose(Cluster(128, 8), {Operation::kAllreduce, 48}, algorithm), algorithm);
  }
}

TEST(CostModelTest, ABucketOfAThousandReplicasCostsLittleMoreThanItsBytes) {
  constexpr double kBytesAlone = 2 * 8 * kMiB * 0.8;
  const Task bucket = {Operation::kAllreduce, 8 * kMiB, true};
  EXPECT_GT(*Cost(Cluster(1000, 1), bucket, Algorithm::kRing), kBytesAlone + 50e6);
  for (const auto& [topology, algorithm] : {std::pair(Cluster(1000, 1), Algorithm::kHalving),
                                            std::pair(Cluster(125, 8), Algorithm::kPerHost)}) {
    EXPECT_EQ(Choose(topology, bucket, Algorithm::kAuto), algorithm);
    EXPECT_LT(*Cost(topology, bucket, algorithm), 1.4 * kBytesAlone);
  }
}

TEST(CostModelTest, AQuantizedAllreduceScattersOnlyAmongFew) {
  const auto choose = [](const Topology& topology, std::size_t bytes, bool any_order) {
    return Choose(topology, {Operation::kAllreduce, bytes, any_order, false, true},
                  Algorithm::kAuto);
  };
  for (std::size_t bytes = 4; bytes < (std::size_t{1} << 42); bytes *= 8) {
    EXPECT_EQ(choose(Cluster(8, 1), bytes, true), Algorithm::kScatter);
    EXPECT_EQ(choose({.ranks = 2}, bytes, false), Algorithm::kScatter);
    for (const int hosts : {9, 64, 1000}) {
      EXPECT_EQ(choose(Cluster(hosts, 1), bytes, false), Algorithm::kLogScatter);
      EXPECT_GT(choose(Cluster(hosts, 1), bytes, true), Algorithm::kScatter);
    }
  }
  EXPECT_EQ(choose(Cluster(64, 1), 8 * kMiB, true), Algorithm::kHalving);
  EXPECT_EQ(choose(Cluster(2, 4), 8 * kMiB, true), Algorithm::kPerHost);
}

TEST(CostModelTest, EveryTaskHasAnAlgorithmAndOnlyThreeEverLinkOneRankWithAllOfMany) {
  using enum Operation;
  for (const int ranks : {9, 1000, 1 << 20}) {
    for (const Operation operation : {kAllreduce, kReduce, kReduceScatter, kAllgather, kBroadcast,
                                      kGather, kScatter, kAllToAll}) {
      for (std::size_t bytes = 1; bytes < (std::size_t{1} << 42); bytes *= 8) {
        const Task task = {operation, bytes};
        const Algorithm algorithm = Choose(Cluster(ranks, 1), task, Algorithm::kAuto);
        ASSERT_TRUE(Cost(Cluster(ranks, 1), task, algorithm));
        const bool may = bytes > 4 * kMiB && operation >= kGather;
        EXPECT_TRUE(may || algorithm > Algorithm::kScatter) << NameOf(operation) << " " << bytes;
      }
    }
  }
}

TEST(TopologyTest, TellsSharedMemoryLoopbackAndANetworkApart) {
  const std::vector<RankLocation> places = {{1, 2, 0}, {1, 2, 0}, {1, 2, 2}, {9, 64, 3}};
  EXPECT_EQ(TopologyOf(places, std::vector{0, 1}).link_kind, LinkKind::kSharedMemory);
  EXPECT_EQ(TopologyOf(places, std::vector{0, 2}).link_kind, LinkKind::kLoopback);
  const Topology all = TopologyOf(places, std::vector{0, 1, 2, 3});
  EXPECT_EQ(std::tuple(all.link_kind, all.hosts, all.largest_host, all.crowding),
            std::tuple(LinkKind::kNetwork, 3, 2, 1.5));
}

}  // namespace
}  // namespace muster
