#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <span>
#include <vector>

// What a benchmark calls, and how its results are checked. Every library's program includes this,
// so it uses nothing of Muster's.
namespace muster::cli {

enum class Operation : std::uint8_t {
  kAllreduce,
  kBroadcast,
  kAllgather,
  kReduceScatter,
  kAllToAll,
};

// By Operation's number.
inline constexpr std::array<const char*, 5> kOperationNames = {
    "allreduce", "broadcast", "allgather", "reduce-scatter", "all-to-all"};

constexpr const char* NameOf(Operation operation) {
  return kOperationNames[static_cast<std::size_t>(operation)];
}

struct BenchCase {
  Operation operation = Operation::kAllreduce;
  std::size_t bytes = 0;    // The longer of a rank's input and output.
  bool fixed_root = false;  // A root that never waits lets successive broadcasts overlap.
  bool quantized = false;
  std::pmr::memory_resource* memory = std::pmr::new_delete_resource();  // For the buffers.
};

// One rank of a library. A call returns whether it succeeded, so false if the library lacks it.
class BenchGroup {
 public:
  using Floats = std::span<float>;

  virtual ~BenchGroup() = default;

  virtual bool Max(double& value) = 0;
  virtual bool Sum(Floats data) = 0;
  // An average, as a sum repeated in place reaches infinity, which is no work to quantize.
  virtual bool QuantizedAverage(Floats /*data*/) { return false; }
  virtual bool Broadcast(Floats /*data*/, int /*root*/) { return false; }
  virtual bool Allgather(Floats /*input*/, Floats /*output*/) { return false; }
  // May overwrite `input`.
  virtual bool ReduceScatter(Floats /*input*/, Floats /*output*/) { return false; }
  virtual bool AllToAll(Floats /*input*/, Floats /*output*/) { return false; }
};

// The multiples 1 to 251 of a number, over and over. They are small, so their sums are exact in any
// order, and the period is prime, so a misplaced block shows.
class Pattern {
 public:
  // Begins at the pattern's element `first`.
  explicit Pattern(float scale, std::size_t first = 0) {
    for (std::size_t i = 0; i < kPeriod; ++i) {
      period_[i] = scale * static_cast<float>(1 + ((first + i) % kPeriod));
    }
  }

  void Fill(std::span<float> data) const {
    for (std::size_t at = 0; at < data.size(); at += kPeriod) {
      std::copy_n(period_.begin(), std::min(kPeriod, data.size() - at), &data[at]);
    }
  }

  bool Equals(std::span<const float> data) const {
    for (std::size_t at = 0; at < data.size(); at += kPeriod) {
      const std::span<const float> part = data.subspan(at, std::min(kPeriod, data.size() - at));
      if (std::memcmp(part.data(), period_.data(), part.size_bytes()) != 0) return false;
    }
    return true;
  }

  // Whether no element is off by more than `fraction` of the largest.
  bool IsNear(std::span<const float> data, float fraction) const {
    if (data.empty()) return true;
    const std::span<const float> used(period_.data(), std::min(kPeriod, data.size()));
    const float bound = fraction * std::ranges::max(used);
    for (std::size_t i = 0; i < data.size(); ++i) {
      if (!(std::abs(data[i] - period_[i % kPeriod]) <= bound)) return false;
    }
    return true;
  }

 private:
  static constexpr std::size_t kPeriod = 251;
  std::array<float, kPeriod> period_ = {};
};

// One rank's buffers for a case.
class Workload {
 public:
  Workload(const BenchCase& what, int rank, int ranks) : what_(what), rank_(rank), ranks_(ranks) {
    const std::size_t count = what.bytes / sizeof(float);
    if (InPlace(what.operation)) {
      input_.resize(count);
      return;
    }
    part_ = (count + ranks - 1) / ranks;
    input_.resize(what.operation == Operation::kAllgather ? part_ : part_ * ranks);
    output_.resize(what.operation == Operation::kReduceScatter ? part_ : part_ * ranks);
  }

  static constexpr bool InPlace(Operation operation) {
    return operation == Operation::kAllreduce || operation == Operation::kBroadcast;
  }

  // The case's size, rounded up if each rank needs an equal part of it.
  std::size_t bytes() const { return std::max(input_.size(), output_.size()) * sizeof(float); }

  bool Call(BenchGroup& group) {
    switch (what_.operation) {
      case Operation::kAllreduce:
        return what_.quantized ? group.QuantizedAverage(input_) : group.Sum(input_);
      case Operation::kBroadcast:
        if (!what_.fixed_root && ++root_ == ranks_) root_ = 0;
        return group.Broadcast(input_, root_);
      case Operation::kAllgather:
        return group.Allgather(input_, output_);
      case Operation::kReduceScatter:
        return group.ReduceScatter(input_, output_);
      case Operation::kAllToAll:
        return group.AllToAll(input_, output_);
    }
    return false;
  }

  // Makes a call on fresh data. True if it gave every rank the right result.
  bool CallAndCheck(BenchGroup& group) {
    Pattern(ScaleOf(rank_)).Fill(input_);
    std::ranges::fill(output_, 0.0F);
    if (!Call(group)) return false;
    double wrong = IsRight() ? 0 : 1;
    return group.Max(wrong) && wrong == 0;
  }

 private:
  static float ScaleOf(int rank) { return static_cast<float>(rank + 1); }

  bool IsRight() const {
    const auto ranks = static_cast<float>(ranks_);
    const float total = ranks * (ranks + 1) / 2;
    switch (what_.operation) {
      case Operation::kAllreduce:
        if (!what_.quantized) return Pattern(total).Equals(input_);
        // One step of 8 bits for each rank's part and for the result.
        return Pattern(total / ranks).IsNear(input_, std::min((ranks + 1) / 127, 0.25F));
      case Operation::kBroadcast:
        return Pattern(ScaleOf(root_)).Equals(input_);
      case Operation::kAllgather:
        return HasEachRanksPart(0);
      case Operation::kReduceScatter:
        return Pattern(total, rank_ * part_).Equals(output_);
      case Operation::kAllToAll:
        return HasEachRanksPart(rank_ * part_);
    }
    return false;
  }

  // The parts that begin at element `first` of the ranks' inputs.
  bool HasEachRanksPart(std::size_t first) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      const std::span<const float> part = std::span(output_).subspan(rank * part_, part_);
      if (!Pattern(ScaleOf(rank), first).Equals(part)) return false;
    }
    return true;
  }

  BenchCase what_;
  int rank_;
  int ranks_;
  int root_ = 0;  // Of the last broadcast.
  std::size_t part_ = 0;
  std::pmr::vector<float> input_{what_.memory};
  std::pmr::vector<float> output_{what_.memory};
};

}  // namespace muster::cli
