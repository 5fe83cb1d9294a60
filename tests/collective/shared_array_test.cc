#include "muster/shared_array.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "collective/transport/shared_heap.h"
#include "oracle.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::HasSubstr;

constexpr std::size_t kCount = 100'000;

SharedArray<float> Filled(std::size_t count, float value) {
  SharedArray<float> array = SharedArray<float>::Create(count).value();
  std::ranges::fill(array, value);
  return array;
}

bool AllAre(std::span<const float> values, float value) {
  return std::ranges::count(values, value) == std::ssize(values);
}

std::int64_t HeapBytes() {
  struct stat facts = {};
  EXPECT_EQ(fstat(HeapFile().get(), &facts), 0);
  return facts.st_blocks * 512;
}

TEST(SharedArrayTest, KeepsTheContractForEveryTypeAndOperation) {
  for (const int size : {2, 3, 8}) {
    World world = Connected(size, Links::kShm);
    for (const DataType type : kReducibleTypes) {
      for (const ReduceOp op : kReduceOps) {
        for (const Memory memory : {Memory::kShared, Memory::kSharedOrPart}) {
          ASSERT_TRUE(
              KeepsTheContract(world, {.count = 2'111, .type = type, .op = op, .memory = memory}));
          ASSERT_EQ(LastAlgorithm(world), Algorithm::kShared);
        }
      }
    }
  }
}

TEST(SharedArrayTest, KeepsTheContractWhicheverRanksHaveOne) {
  std::mt19937 random(1);
  for (const Links links : {Links::kShm, Links::kMixed, Links::kTcp}) {
    for (const int size : {1, 2, 3, 5, 11}) {
      World world = Connected(size, links);
      for (int round = 0; round < (links == Links::kShm ? 30 : 3); ++round) {
        ASSERT_TRUE(KeepsTheContract(world, {.count = random() % (std::size_t{4} << random() % 16),
                                             .type = kReducibleTypes[random() % 4],
                                             .seed = random(),
                                             .memory = static_cast<Memory>(1 + (random() % 3))}));
      }
    }
  }
}

// By some algorithms, one rank sends nothing until it has heard from all others.
TEST(SharedArrayTest, AnyOneRankMayBeTheOnlyOneWithOrWithoutOne) {
  World world = Connected(5, Links::kShm);
  for (int rank = 0; rank < world.size(); ++rank) {
    world.communicator(rank).set_timeout(absl::Seconds(20));
  }
  for (int odd = 0; odd < 2 * world.size(); ++odd) {
    for (const std::size_t count : {600, 4'000, 200'000}) {
      ASSERT_ALL_OK(world.Run([&](Communicator& comm) {
        if ((comm.rank() == odd / 2) == (odd % 2 == 0)) return SumOnes(comm, count);
        const SharedArray<float> ones = Filled(count, 1);
        absl::Status status = comm.Allreduce(ones);
        EXPECT_TRUE(AllAre(ones, 5));
        return status;
      }));
    }
  }
}

TEST(SharedArrayTest, AnAlgorithmThatIsAskedForIsTaken) {
  World world = Forced(2, Links::kShm, Algorithm::kRing);
  ASSERT_TRUE(KeepsTheContract(world, {.count = kCount, .memory = Memory::kShared}));
  EXPECT_EQ(LastAlgorithm(world), Algorithm::kRing);
}

TEST(SharedArrayTest, RanksWithOtherLengthsAreOutOfStep) {
  for (const bool both_shared : {true, false}) {
    World world = Connected(2, Links::kShm);
    EXPECT_THAT(world.Run([&](Communicator& comm) {
      if (comm.rank() == 1 && !both_shared) return SumOnes(comm, 5'001);
      return comm.Allreduce(Filled(5'000 + comm.rank(), 1));
    }),
                Each(OutOfStep("5000 f32", "5001 f32")));
  }
}

TEST(SharedArrayTest, AFailedCallLeavesTheRestOfAnArrayAloneAndTheArrayFitForTheNext) {
  const std::vector<SharedArray<float>> arrays = [] {
    std::vector<SharedArray<float>> made(2);
    for (SharedArray<float>& each : made) each = Filled(kCount, 1);
    return made;
  }();
  for (const std::size_t count : {kCount / 2, kCount}) {
    World failing = Connected(2, Links::kShm);
    failing.Destroy(1);
    EXPECT_THAT(failing.communicator(0).Allreduce(std::span(arrays[0]).first(count)), Blames(1));
    EXPECT_TRUE(AllAre(std::span(arrays[0]).subspan(count), 1));
  }
  World world = Connected(2, Links::kShm);
  std::ranges::fill(arrays[0], 2);
  ASSERT_ALL_OK(world.Run([&](Communicator& comm) { return comm.Allreduce(arrays[comm.rank()]); }));
  EXPECT_EQ(LastAlgorithm(world), Algorithm::kShared);
  EXPECT_TRUE(AllAre(arrays[0], 3) && AllAre(arrays[1], 3));
}

TEST(SharedArrayTest, IsZerosAndGivesItsMemoryBackAlthoughAPeerHasItMapped) {
  World world = Connected(2, Links::kShm);
  const SharedArray<float> keeps_the_file = Filled(1, 1);
  const std::int64_t before = HeapBytes();
  for (std::size_t count = kCount; count < 20 * kCount; count *= 2) {
    ASSERT_ALL_OK(world.Run([&](Communicator& comm) -> absl::Status {
      MUSTER_ASSIGN_OR_RETURN(const auto array, SharedArray<float>::Create(count));
      EXPECT_TRUE(AllAre(array, 0));
      std::ranges::fill(array, 1);
      MUSTER_RETURN_IF_ERROR(comm.Allreduce(array));
      EXPECT_TRUE(AllAre(array, 2));
      EXPECT_GT(HeapBytes(), before);
      return absl::OkStatus();
    }));
    EXPECT_EQ(HeapBytes(), before);
  }
}

TEST(SharedArrayTest, ThousandsTakeOneDescriptor) {
  const SharedArray<float> first = Filled(1, 1);
  const std::size_t before = OpenFiles().size();
  std::vector<SharedArray<float>> arrays(3'000);
  for (SharedArray<float>& each : arrays) each = Filled(3, 1);
  EXPECT_EQ(OpenFiles().size(), before);
}

TEST(SharedArrayTest, WhatAForkedChildWritesOrFreesDoesNotReachTheParent) {
  SharedArray<float> written = Filled(kCount, 1);
  SharedArray<float> freed = Filled(kCount, 2);
  const pid_t child = fork();
  if (child == 0) {
    const bool inherited = AllAre(written, 1);
    std::ranges::fill(written, 7);
    freed = Filled(kCount, 8);
    _exit(inherited && AllAre(written, 7) && AllAre(freed, 8) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(AllAre(written, 1) && AllAre(freed, 2));
}

TEST(SharedArrayTest, IsAnOrdinaryArrayWhereFilesMayNotBeThatLarge) {
  World world = Connected(2, Links::kShm);
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit none = {0, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &none);
  const SharedArray<float> huge = SharedArray<float>::Create(std::size_t{1} << 28).value();
  setrlimit(RLIMIT_FSIZE, &before);
  const SharedArray<float> other = Filled(kCount, 1);
  ASSERT_ALL_OK(world.Run([&](Communicator& comm) {
    return comm.Allreduce(std::span(comm.rank() == 0 ? huge : other).first(kCount));
  }));
  EXPECT_NE(LastAlgorithm(world), Algorithm::kShared);
  EXPECT_TRUE(AllAre(std::span(huge).first(kCount), 1));
}

TEST(SharedArrayTest, RefusesWhatCannotBeAllocatedOrWasNot) {
  for (const std::size_t count : {std::size_t{1} << 50, SIZE_MAX / 2}) {
    EXPECT_THAT(SharedArray<float>::Create(count).status(),
                StatusIs(StatusCode::kResourceExhausted, HasSubstr("shared array")));
  }
  EXPECT_EQ(SharedArray<float>::Create(0)->size(), 0);
  std::byte* const memory = AllocateShared(100).value();
  EXPECT_FALSE(FreeShared(memory + 1));
  EXPECT_TRUE(FreeShared(memory));
  EXPECT_FALSE(FreeShared(memory));
}

}  // namespace
}  // namespace muster::test
