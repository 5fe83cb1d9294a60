#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "muster/replica.h"

namespace muster::test {

// A model whose weights show whether each micro-batch went into exactly one update, in order.
class ToyModel {
 public:
  static constexpr int kMicroBatches = 7;

  // Each rank starts from other weights, so only healing can make them agree.
  explicit ToyModel(int rank, std::size_t size = 1000);

  State state() { return {{"weights", weights_}}; }
  std::vector<std::int64_t>& weights() { return weights_; }
  std::uint64_t Digest() const;

  void Reduce(Step& step);
  bool CommitAndApply(Step& step);

  // One process's result, without Muster.
  static std::uint64_t DigestAfter(std::int64_t steps, std::int64_t skipped = -1, int rank = 0,
                                   std::size_t size = 1000);

 private:
  void Accumulate(std::int64_t step, std::int64_t micro_batch);
  void Apply();

  std::vector<std::int64_t> weights_;
  std::vector<std::int64_t> gradient_;
};

}  // namespace muster::test
