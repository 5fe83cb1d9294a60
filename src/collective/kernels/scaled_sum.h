#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "muster/data_type.h"

namespace muster {

// Sums of tensors over the whole range of float32, whose bits do not depend on the order of the
// terms, or on which rank added which.
//
// A term is added in fixed point, at a scale that its own largest value chooses. So no rank needs
// to know another's terms, and each tensor has one sum for each scale that is in use: mostly one.
// Values that would keep too few bits at that scale make a further term.
//
//   for (...) sum.Add(tensor, values);
//   Allreduce(sum.scales(), kMax);
//   sum.Align();
//   Allreduce(sum.sums(), kSum);
//   sum.Read(mean, count);
//
// Not thread-safe.
class ScaledSum {
 public:
  // `max_terms` is the most that all ranks together add to one tensor between Clear()s.
  static constexpr std::int64_t kMaxTerms = (std::int64_t{1} << 21) - 1;
  using Sums = std::pmr::vector<std::int64_t>;
  static absl::StatusOr<ScaledSum> Create(
      const std::vector<std::size_t>& sizes, std::int64_t max_terms,
      std::pmr::memory_resource* memory = std::pmr::new_delete_resource());

  // InvalidArgument: there is no such tensor, or it has another size.
  absl::Status Add(std::size_t tensor, std::span<const float> values);

  // Whether each tensor has a sum at each scale.
  std::shared_ptr<std::vector<std::uint8_t>> scales() const { return scales_; }

  // Lays out the sums as every rank does that has the same scales().
  void Align();

  // Valid from Align() to the next Clear().
  std::shared_ptr<Sums> sums() const { return sums_; }

  // All tensors end to end, each sum over `divisor`. Infinities and NaNs add as floats do.
  // InvalidArgument: `values` has another size, or is neither of float32 nor of float64.
  absl::Status Read(Array values, double divisor) const;

  void Clear();

 private:
  struct Part {
    int scale;
    std::size_t offset;  // In sums_.
  };
  struct Tensor {
    std::size_t size;
    std::size_t offset;       // Of its first part. Any others come after all the first ones.
    std::vector<Part> parts;  // After Align(), by falling scale.
  };

  ScaledSum() = default;

  // And whether they are new, and so may hold anything.
  std::pair<std::int64_t*, bool> SumsAt(std::size_t tensor, int scale);
  int FractionBits(int scale) const;
  template <typename Real>
  void ReadTensor(const Tensor& tensor, double divisor, Real* values) const;

  std::vector<Tensor> tensors_;
  std::size_t size_ = 0;
  int term_bits_ = 0;  // What `max_terms` leaves of an integer.
  std::shared_ptr<std::vector<std::uint8_t>> scales_;
  std::shared_ptr<Sums> sums_;  // Only those of the tensors' parts mean anything.
};

}  // namespace muster
