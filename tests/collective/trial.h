#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include <gtest/gtest.h>

#include "collective/transport/frame.h"
#include "muster/communicator.h"
#include "world.h"

namespace muster::test {

inline constexpr std::array kAlgorithms = {
    Algorithm::kDirect, Algorithm::kStar,    Algorithm::kScatter,
    Algorithm::kRing,   Algorithm::kLog,     Algorithm::kLogScatter,
    Algorithm::kTree,   Algorithm::kPerHost, Algorithm::kHalving};

// With kSend, every rank sends to the one `root` + 1 steps on.
inline constexpr std::array kOperations = {
    Operation::kAllreduce,         Operation::kReduce,
    Operation::kReduceScatter,     Operation::kAllgather,
    Operation::kVariableAllgather, Operation::kAllgatherBytes,
    Operation::kBroadcast,         Operation::kGather,
    Operation::kScatter,           Operation::kAllToAll,
    Operation::kVariableAllToAll,  Operation::kSend,
    Operation::kBarrier,           Operation::kSplit};

// Where an allreduce's array lies. Where there is a choice, each rank draws its own.
enum class Memory : std::uint8_t { kOrdinary, kShared, kSharedOrPart, kAny };

inline constexpr std::size_t kLongSharedCount = 4'000'000;

// One call on random values.
struct Trial {
  Operation operation = Operation::kAllreduce;
  std::size_t count = 0;  // Of the longer array, roughly.
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  ReduceOrder order = ReduceOrder::kFixed;
  int root = 0;
  bool in_place = false;  // Where the call allows it.
  std::uint64_t seed = 0;
  bool quantized = false;  // Its result is not compared.
  Memory memory = Memory::kOrdinary;

  std::string ToString() const;
};

// One rank's call, which also fails if its arrays end up other than the oracle's. It may be
// repeated.
std::function<absl::Status(Communicator&)> Prepare(const Trial& trial, int ranks);

// Makes the call on every rank, and compares every rank's arrays with the oracle's.
testing::AssertionResult KeepsTheContract(World& world, const Trial& trial);

// A connected world whose ranks ask for one algorithm.
World Forced(int size, Links links, Algorithm algorithm);

// What rank 0's last call used.
Algorithm LastAlgorithm(World& world);

}  // namespace muster::test
