// Every call gives what the oracle does, whatever its algorithm and links.

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "base/status.h"
#include "collective/algorithms/cost_model.h"
#include "collective/group.h"
#include "collective/transport/shm_segment.h"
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

INSTANTIATE_TEST_SUITE_P(, AlgorithmTest,
                         testing::Combine(testing::Values(Algorithm::kAuto, Algorithm::kDirect,
                                                          Algorithm::kStar, Algorithm::kScatter,
                                                          Algorithm::kRing, Algorithm::kLog,
                                                          Algorithm::kLogScatter, Algorithm::kTree,
                                                          Algorithm::kPerHost, Algorithm::kHalving),
                                          AllLinks()),
                         [](const auto& each) {
                           return absl::StrReplaceAll(NameOf(std::get<0>(each.param)),
                                                      {{"-", "_"}}) +
                                  "_" + LinksName({std::get<1>(each.param), 0});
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
        Tuning::For(size, LinkKindOf(shared ? Links::kShm : Links::kTcp)).piece_bytes / 8;
    for (const std::size_t edge : {4UL, piece, piece * size}) {
      for (const std::size_t count : {edge - 1, edge, edge + 1}) {
        ASSERT_TRUE(KeepsTheContract(world, {.count = count, .type = DataType::kFloat64}));
      }
    }
  }
}

TEST_P(ContractTest, HoldsThroughMorePiecesThanAPipelineHolds) {
  const Tuning tuning = Tuning::For(3, LinkKindOf(GetParam()));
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

// Only another machine is taken for one across a network, so this tells the subgroup that it is.
TEST_P(ContractTest, HoldsInTheDeepPipelinesOfANetwork) {
  constexpr int kRanks = 3;
  constexpr std::size_t kCount = 5'000'001;
  World world(kRanks, GetParam());
  EXPECT_ALL_OK(OnThreads(kRanks, [&world](int rank) {
    MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<Group> group, world.ConnectGroup(rank));
    Subgroup& subgroup = group->all();
    subgroup.set_topology({.ranks = kRanks, .link_kind = LinkKind::kNetwork});
    EXPECT_GT(kCount * 4 / kRanks,
              subgroup.tuning().ring_window * subgroup.tuning().ring_piece_bytes);
    std::vector<std::int32_t> values(kCount);
    for (const int receiver : {Reduction::kEveryRank, 1}) {
      for (const Algorithm algorithm : {Algorithm::kScatter, Algorithm::kRing}) {
        std::iota(values.begin(), values.end(), rank);
        MUSTER_RETURN_IF_ERROR(group->engine().Begin({.operation = Operation::kReduce}, algorithm));
        MUSTER_RETURN_IF_ERROR(
            Reduce(subgroup, algorithm,
                   Reduction::InPlace({DataType::kInt32}, kCount,
                                      reinterpret_cast<std::byte*>(values.data()), receiver)));
        MUSTER_RETURN_IF_ERROR(group->engine().Finish());
        const bool summed = receiver == Reduction::kEveryRank || receiver == rank;
        EXPECT_TRUE(std::ranges::all_of(values, [&, i = 0](std::int32_t value) mutable {
          ++i;
          return value == (summed ? 3 * i : i - 1 + rank);
        }));
      }
    }
    return absl::OkStatus();
  }));
}

// All but its last bytes are the same few pages over and over, so it takes little memory.
class AliasedMemory {
 public:
  static constexpr std::size_t kPeriod = std::size_t{16} << 20;
  static constexpr std::size_t kBytes = (std::size_t{1} << 32) + 5;

  AliasedMemory()
      : bytes_(static_cast<std::uint8_t*>(
            mmap(nullptr, kBytes, kAccess, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    const UniqueFd file = CreateSegmentFile(kPeriod).value();
    for (std::size_t offset = 0; offset + kPeriod < kBytes; offset += kPeriod) {
      EXPECT_NE(mmap(bytes_ + offset, kPeriod, kAccess, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                     file.get(), 0),
                MAP_FAILED);
    }
  }
  AliasedMemory(const AliasedMemory&) = delete;
  AliasedMemory& operator=(const AliasedMemory&) = delete;
  ~AliasedMemory() { munmap(bytes_, kBytes); }

  std::span<std::uint8_t> bytes() const { return {bytes_, kBytes}; }

 private:
  static constexpr int kAccess = PROT_READ | PROT_WRITE;
  std::uint8_t* bytes_;
};

TEST(HugeCountTest, ElementsPastTwoToTheThirtyTwoAreReducedAndBroadcast) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "the sanitizer's shadow of each page would be real";
#endif
  World world = Connected(2, Links::kTcp);
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    const AliasedMemory mirage;
    const std::span<std::uint8_t> bytes = mirage.bytes();
    bytes[comm.rank()] = 1;
    bytes.back() = static_cast<std::uint8_t>(7 + comm.rank());
    MUSTER_RETURN_IF_ERROR(comm.Allreduce(bytes, ReduceOp::kMax));
    EXPECT_EQ(std::tuple(bytes[0], bytes[1], bytes[2], bytes.back()), std::tuple(1, 1, 0, 8));
    bytes.back() = static_cast<std::uint8_t>(20 + comm.rank());
    MUSTER_RETURN_IF_ERROR(comm.Broadcast(bytes, 1));
    EXPECT_EQ(bytes.back(), 21);
    return absl::OkStatus();
  }));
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
