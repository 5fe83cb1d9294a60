#pragma once

#include <algorithm>
#include <cstddef>

#include <absl/status/status.h>

#include "collective/algorithms/subgroup.h"
#include "collective/kernels/reduce.h"
#include "muster/communicator.h"
#include "muster/reduction.h"

// Allreduce, reduce and reduce-scatter, which differ only in who gets the result. Each function has
// sent everything when it returns.
namespace muster {

struct Reduction {
  static constexpr int kEveryRank = -1;
  static constexpr int kChunkOwners = -2;

  ReduceSpec spec;
  std::size_t count = 0;
  int receiver = kEveryRank;  // Or a root.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  // For the elements that this rank wants. It may be their input.
  bool quantized = false;  // An allreduce of f32, f16 or bf16 that sends blocks of 8-bit values.

  static Reduction InPlace(const ReduceSpec& spec, std::size_t count, std::byte* data,
                           int receiver = kEveryRank) {
    return {spec, count, receiver, data, data};
  }

  std::size_t width() const { return SizeOf(spec.type); }
  std::size_t bytes() const { return count * width(); }

  Chunk WantedBy(const Subgroup& subgroup, int rank) const {
    if (receiver == kChunkOwners) return ChunkOf(count, subgroup.size(), rank);
    return {.end = receiver == kEveryRank || receiver == rank ? count : 0};
  }

  ConstBytes Input(Chunk part) const {
    return {input + (part.begin * width()), part.size() * width()};
  }

  // `part` lies within what this rank wants.
  Bytes Output(const Subgroup& subgroup, Chunk part) const {
    return {output + ((part.begin - WantedBy(subgroup, subgroup.rank()).begin) * width()),
            part.size() * width()};
  }

  // `fast`: the caller accepts any order.
  Task AsTask(bool fast) const {
    Operation operation = receiver == kChunkOwners ? Operation::kReduceScatter : Operation::kReduce;
    if (receiver == kEveryRank) operation = Operation::kAllreduce;
    return {.operation = operation,
            .bytes = bytes(),
            .any_order = receiver == kEveryRank && (fast || !spec.rounds()),
            .widens = spec.widens(),
            .quantized = quantized};
  }
};

// The k-th run of `length` elements in `whole`. Past the end, it is empty.
inline Chunk PieceOf(Chunk whole, std::size_t length, std::size_t k) {
  const std::size_t begin = std::min(whole.begin + (k * length), whole.end);
  return {.begin = begin, .end = std::min(begin + length, whole.end)};
}

// How many pieces the longest chunk has; at least one, so that every rank is heard from.
inline std::size_t PiecesPerChunk(std::size_t count, int ranks, std::size_t length) {
  return std::max<std::size_t>((ChunkOf(count, ranks, 0).size() + length - 1) / length, 1);
}

// By any algorithm that the cost model gives for it, but kPerHost. kHalving takes only a
// segment: no 16-bit floats, and for a quantized one no more than it may stage.
absl::Status Reduce(Subgroup& subgroup, Algorithm algorithm, const Reduction& reduction);

// The two that work in a pipeline of pieces, for any length.
absl::Status ReduceByScattering(Subgroup& subgroup, const Reduction& reduction);
absl::Status ReduceAroundRing(Subgroup& subgroup, const Reduction& reduction);

absl::Status AllreduceByHalving(Subgroup& subgroup, const Reduction& reduction);

}  // namespace muster
