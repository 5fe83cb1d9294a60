#include "worker/toy_training.h"

#include <algorithm>
#include <numeric>

namespace muster::test {
namespace {

constexpr std::int64_t kModulus = 1'000'000'007;
constexpr std::size_t kGradientSize = 64;

}  // namespace

ToyModel::ToyModel(int rank, std::size_t size) : weights_(size), gradient_(kGradientSize) {
  std::iota(weights_.begin(), weights_.end(), 1000 * rank);
}

std::uint64_t ToyModel::Digest() const {
  std::uint64_t digest = 0;
  for (const std::int64_t weight : weights_)
    digest = digest * 31 + static_cast<std::uint64_t>(weight);
  return digest;
}

void ToyModel::Reduce(Step& step) {
  std::ranges::fill(gradient_, 0);
  for (const std::int64_t micro_batch : step.Share(kMicroBatches)) {
    Accumulate(step.number(), micro_batch);
  }
  step.Allreduce(gradient_);
}

bool ToyModel::CommitAndApply(Step& step) {
  if (!step.Commit()) return false;
  Apply();
  return true;
}

void ToyModel::Accumulate(std::int64_t step, std::int64_t micro_batch) {
  for (std::size_t i = 0; i < kGradientSize; ++i) {
    gradient_[i] += (weights_[i] + step) * (micro_batch + 2) * (micro_batch + 3) % kModulus;
  }
}

void ToyModel::Apply() {
  for (std::size_t i = 0; i < kGradientSize; ++i) {
    weights_[i] = (3 * weights_[i] + gradient_[i]) % kModulus;
  }
}

std::uint64_t ToyModel::DigestAfter(std::int64_t steps, std::int64_t skipped, int rank,
                                    std::size_t size) {
  ToyModel model(rank, size);
  for (std::int64_t step = 0; step < steps; ++step) {
    if (step == skipped) continue;
    std::ranges::fill(model.gradient_, 0);
    for (int i = 0; i < kMicroBatches; ++i) model.Accumulate(step, i);
    model.Apply();
  }
  return model.Digest();
}

}  // namespace muster::test
