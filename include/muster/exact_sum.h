#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "muster/data_type.h"

namespace muster {

// A sum of float arrays whose bits do not depend on the order of the terms, or on which rank added
// which. Each value is rounded once, to the nearest multiple of 2^-fraction_bits (ties to even),
// and added as a 64-bit integer. Every CPU gives the same result, in the default rounding mode.
//
//   sum.Clear();
//   for (std::int64_t batch : step.Share(16)) status.Update(sum.Add(Gradient(batch)));
//   step.Allreduce(sum.array());
//
// Not thread-safe.
class ExactSum {
 public:
  // Every rank must use the same options.
  struct Options {
    std::size_t size = 0;  // Elements in the sum, at most 2^40.
    // The most values that all ranks together add to one element between Clear()s: 1 to 2^32.
    std::int64_t max_terms = 0;
    int fraction_bits = 32;  // 0 to 62.
  };

  // The sum starts at zero. InvalidArgument: an option is out of range; the message names it.
  // ResourceExhausted: there is no memory for it.
  static absl::StatusOr<ExactSum> Create(const Options& options);

  std::size_t size() const { return sums_.size(); }

  // Add() takes magnitudes below this, so that `max_terms` of them cannot overflow:
  // 2^(63 - fraction_bits - ceil(log2(max_terms))).
  float limit() const { return limit_; }

  // Adds values[i] to element offset + i. An error leaves the sum unchanged.
  //   OutOfRange: a value is not finite, or not below limit(). That depends on the value alone, and
  //     the message gives the first such value and its element.
  //   InvalidArgument: the values do not fit in the sum.
  //   FailedPrecondition: this rank alone has added more than `max_terms` times size() values.
  absl::Status Add(std::span<const float> values, std::size_t offset = 0);

  void Clear();

  // The integers, to be summed over the ranks by Allreduce().
  Array array() { return sums_; }

  // Sets values[i] to the float nearest to element offset + i.
  // InvalidArgument: the values reach past the end of the sum.
  absl::Status Read(std::span<float> values, std::size_t offset = 0) const;

 private:
  explicit ExactSum(const Options& options);

  std::vector<std::int64_t> sums_;
  std::int64_t max_terms_;
  int fraction_bits_;
  float limit_;
  std::uint64_t values_added_ = 0;
};

}  // namespace muster
