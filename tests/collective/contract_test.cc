// Every call gives what the oracle does, whatever its algorithm and links.

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "collective/tuning.h"
#include "oracle.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::IsSupersetOf;

template <typename T>
T Below(T end) {
  return *rc::gen::resize(100, rc::gen::inRange<T>(0, end));
}

Trial DrawTrial(int ranks) {
  // Small arrays have empty chunks, and the largest fill a few frames.
  const std::array<std::size_t, 4> limits = {2UL * ranks, 300, 5'000, 200'000UL / ranks};
  Trial trial = {.operation = kOperations[Below(2) == 0 ? Below(3) : Below(kOperations.size())],
                 .count = Below(limits[Below(limits.size())]),
                 .type = kReducibleTypes[Below(2) == 0 ? Below(4) : Below(kReducibleTypes.size())],
                 .op = kReduceOps[Below(kReduceOps.size())],
                 .root = Below(ranks),
                 .in_place = Below(2) == 0,
                 .seed = Below<std::uint64_t>(1'000'000)};
  if (trial.operation == Operation::kAllreduce && Below(2) == 0) trial.order = ReduceOrder::kFast;
  return trial;
}

World Forced(int size, Links links, Algorithm algorithm) {
  World world(size, links);
  for (int rank = 0; rank < size; ++rank) world.options(rank).algorithm = algorithm;
  EXPECT_ALL_OK(world.Connect());
  return world;
}

// What the manual says each algorithm serves.
std::set<Operation> ServedBy(Algorithm algorithm, Links links) {
  using enum Operation;
  if (algorithm == Algorithm::kAuto) return {};
  if (algorithm == Algorithm::kPerHost && links != Links::kMixed) return {};
  if (algorithm >= Algorithm::kTree) return {kAllreduce};
  std::set served = {kAllreduce, kReduce, kReduceScatter};
  if (algorithm == Algorithm::kScatter || algorithm == Algorithm::kLogScatter) return served;
  served.insert(kBroadcast);
  if (algorithm == Algorithm::kRing) return served;
  served.insert({kAllgather, kVariableAllgather, kGather, kScatter, kBarrier});
  if (algorithm != Algorithm::kStar) served.insert(kAllToAll);
  return served;
}

class AlgorithmTest : public testing::TestWithParam<std::tuple<Algorithm, Links>> {
 protected:
  static Algorithm algorithm() { return std::get<0>(GetParam()); }
  static Links links() { return std::get<1>(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(
    , AlgorithmTest,
    testing::Combine(testing::Values(Algorithm::kAuto, Algorithm::kDirect, Algorithm::kStar,
                                     Algorithm::kScatter, Algorithm::kRing, Algorithm::kLog,
                                     Algorithm::kLogScatter, Algorithm::kTree, Algorithm::kPerHost),
                     AllLinks()),
    [](const auto& each) {
      return absl::StrReplaceAll(NameOf(std::get<0>(each.param)), {{"-", "_"}}) + "_" +
             LinksName({std::get<1>(each.param), 0});
    });

TEST_P(AlgorithmTest, KeepsTheContractForAnyCallOfUpToSixteenRanks) {
  std::map<int, World> worlds;
  std::set<Operation> served;
  EXPECT_TRUE(Holds(220, [&] {
    const int size = 1 + Below(Below(2) == 0 ? 6 : 16);
    if (!worlds.contains(size)) worlds.emplace(size, Forced(size, links(), algorithm()));
    World& world = worlds.at(size);
    const Trial trial = DrawTrial(size);
    if (const testing::AssertionResult kept = KeepsTheContract(world, trial); !kept) {
      RC_FAIL(kept.message());
    }
    if (size > 2 && LastAlgorithm(world) == algorithm()) served.insert(trial.operation);
  }));
  EXPECT_THAT(served, IsSupersetOf(ServedBy(algorithm(), links())));
}

TEST_P(AlgorithmTest, KeepsTheContractForEveryTypeAndOperation) {
  World world = Forced(5, links(), algorithm());
  for (const DataType type : kReducibleTypes) {
    for (const ReduceOp op : kReduceOps) {
      for (const ReduceOrder order : {ReduceOrder::kFixed, ReduceOrder::kFast}) {
        ASSERT_TRUE(
            KeepsTheContract(world, {.count = 333, .type = type, .op = op, .order = order}));
      }
    }
  }
}

class ContractTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, ContractTest, AllLinks(), LinksName);

TEST_P(ContractTest, HoldsOnBothSidesOfEveryThreshold) {
  for (const int size : {2, 3, 5}) {
    World world = Connected(size, GetParam());
    const bool shared = world.communicator(0).transport_to(size - 1) != Transport::kTcp;
    const std::size_t piece =
        Tuning::For(size, MediumOf(shared ? Links::kShm : Links::kTcp)).piece_bytes / 8;
    for (const std::size_t edge : {4UL, piece, piece * size}) {
      for (const std::size_t count : {edge - 1, edge, edge + 1}) {
        ASSERT_TRUE(KeepsTheContract(world, {.count = count, .type = DataType::kFloat64}));
      }
    }
  }
}

TEST_P(ContractTest, HoldsThroughMorePiecesThanAPipelineHolds) {
  const Tuning tuning = Tuning::For(3, MediumOf(GetParam()));
  for (const Algorithm algorithm : {Algorithm::kScatter, Algorithm::kRing}) {
    World world = Forced(3, GetParam(), algorithm);
    const std::size_t piece =
        algorithm == Algorithm::kRing ? tuning.ring_piece_bytes : tuning.piece_bytes;
    for (const Operation operation : std::span(kOperations).first(3)) {
      ASSERT_TRUE(KeepsTheContract(world, {.operation = operation,
                                           .count = (2 * piece) + 2,
                                           .type = DataType::kFloat64,
                                           .root = 1}));
    }
  }
}

TEST_P(ContractTest, HoldsForSixteenBitPartialsThroughALongRing) {
  World world = Forced(3, GetParam(), Algorithm::kRing);
  for (const Operation operation : std::span(kOperations).first(3)) {
    ASSERT_TRUE(KeepsTheContract(world, {.operation = operation,
                                         .count = 700'001,
                                         .type = DataType::kBFloat16,
                                         .op = ReduceOp::kAverage,
                                         .root = 2}));
  }
}

TEST_P(ContractTest, HoldsForLongMessagesOverSeveralConnections) {
  for (const int size : {3, 10}) {
    World world(size, GetParam());
    for (int rank = 0; rank < size; ++rank) world.options(rank).connections = 3;
    ASSERT_ALL_OK(world.Connect());
    for (const Operation operation : kOperations) {
      ASSERT_TRUE(KeepsTheContract(world, {.operation = operation,
                                           .count = 600'001UL / size,
                                           .type = DataType::kInt64,
                                           .root = 2}));
    }
  }
}

TEST_P(ContractTest, HoldsForSixtyFourRanks) {
  World world = Connected(64, GetParam());
  for (const Operation operation : kOperations) {
    ASSERT_TRUE(KeepsTheContract(world, {.operation = operation, .count = 1'000, .root = 37}));
  }
  EXPECT_TRUE(
      KeepsTheContract(world, {.count = 2, .type = DataType::kInt64, .op = ReduceOp::kMax}));
  EXPECT_ALL_OK(world.Run([](Communicator& comm) { return SumOnes(comm, 1'100'001); }));
}

TEST(PerHostTest, HoldsThroughSeveralSegmentsAndHostsOfUnequalSize) {
  World world(5, Links::kMixed);
  for (int rank = 0; rank < 5; ++rank) {
    world.options(rank).memory_domain = rank == 3 ? 2 : rank % 2;
    world.options(rank).algorithm = Algorithm::kPerHost;
  }
  ASSERT_ALL_OK(world.Connect());
  EXPECT_TRUE(KeepsTheContract(world, {.count = (Tuning::kMostStaged / 4) + 9,
                                       .type = DataType::kBFloat16,
                                       .op = ReduceOp::kAverage,
                                       .order = ReduceOrder::kFast}));
  EXPECT_EQ(LastAlgorithm(world), Algorithm::kPerHost);
}

}  // namespace
}  // namespace muster::test
