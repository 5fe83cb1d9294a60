#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace muster {

// The numbers travel between ranks, so they never change.
enum class ReduceOp : std::uint8_t {
  kSum = 0,
  kMax = 1,
  kMin = 2,
  kProduct = 3,
  kAverage = 4,  // The sum, divided by the number of ranks. Integers are rounded toward zero.
};

enum class ReduceOrder : std::uint8_t {
  kFixed,  // The same bits whatever the algorithm, links and hosts.
  kFast,   // The same bits on every rank, and from run to run on the same hosts.
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  ReduceOrder order = ReduceOrder::kFixed;

  // Sends 8 bits for each element: for a sum or average of f32, f16 or bf16 over slow links. Every
  // rank gets the same bits. docs/collectives.md has the bound on their error.
  bool quantized = false;
};

// Elements of an array.
struct Chunk {
  std::size_t begin = 0;
  std::size_t end = 0;

  constexpr std::size_t size() const { return end - begin; }
};

// A reduction splits its array into one chunk for each rank, the first `count % ranks` of them one
// element longer.
constexpr Chunk ChunkOf(std::size_t count, int ranks, int rank) {
  const auto index = static_cast<std::size_t>(rank);
  const std::size_t shorter = count / static_cast<std::size_t>(ranks);
  const std::size_t longer_chunks = count % static_cast<std::size_t>(ranks);
  const std::size_t begin = (index * shorter) + std::min(index, longer_chunks);
  return {.begin = begin, .end = begin + shorter + (index < longer_chunks ? 1 : 0)};
}

}  // namespace muster
