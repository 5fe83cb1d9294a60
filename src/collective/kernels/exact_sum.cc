#include "muster/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <new>

#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/status.h"
#include "collective/kernels/fixed_point.h"

namespace muster {
namespace {

constexpr std::size_t kMaxSize = std::size_t{1} << 40;
// This leaves a term at least 31 bits, more than a float has, so rounding never lifts a value that
// is below the limit up to it.
constexpr std::int64_t kMaxTerms = std::int64_t{1} << 32;
constexpr int kMaxFractionBits = 62;

absl::Status CheckFits(std::size_t count, std::size_t offset, std::size_t size) {
  if (offset <= size && count <= size - offset) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "ExactSum: %d values at offset %d do not fit in a sum of %d elements", count, offset, size));
}

absl::Status RefusedValueError(float value, std::size_t element, float limit) {
  if (!std::isfinite(value)) {
    return absl::OutOfRangeError(absl::StrFormat(
        "ExactSum: the value for element %d is %g, which is not finite", element, value));
  }
  return absl::OutOfRangeError(absl::StrFormat(
      "ExactSum: the value for element %d is %.9g, which could overflow the sum. Keep magnitudes "
      "below %.9g, or lower fraction_bits or max_terms",
      element, value, limit));
}

float LimitOf(const ExactSum::Options& options) {
  const auto terms = static_cast<std::uint64_t>(options.max_terms);
  const auto headroom = static_cast<int>(std::bit_width(terms - 1));
  return std::ldexp(1.0F, 63 - headroom - options.fraction_bits);
}

}  // namespace

absl::StatusOr<ExactSum> ExactSum::Create(const Options& options) {
  const auto size = static_cast<std::int64_t>(options.size);
  MUSTER_RETURN_IF_ERROR(CheckRange("ExactSum: size", size, 0, kMaxSize));
  MUSTER_RETURN_IF_ERROR(CheckRange("ExactSum: max_terms", options.max_terms, 1, kMaxTerms));
  MUSTER_RETURN_IF_ERROR(
      CheckRange("ExactSum: fraction_bits", options.fraction_bits, 0, kMaxFractionBits));
  try {
    return ExactSum(options);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("ExactSum: there is no memory for %d elements", options.size));
  }
}

ExactSum::ExactSum(const Options& options)
    : sums_(options.size),
      max_terms_(options.max_terms),
      fraction_bits_(options.fraction_bits),
      limit_(LimitOf(options)) {}

absl::Status ExactSum::Add(std::span<const float> values, std::size_t offset) {
  MUSTER_RETURN_IF_ERROR(CheckFits(values.size(), offset, size()));
  if (values.empty()) return absl::OkStatus();
  if (!(MagnitudesOf(values, {}).largest < limit_)) {
    const auto refused =
        std::ranges::find_if(values, [&](float value) { return !(std::abs(value) < limit_); });
    return RefusedValueError(*refused, offset + (refused - values.begin()), limit_);
  }
  const std::uint64_t values_added = values_added_ + values.size();
  if ((values_added - 1) / size() >= static_cast<std::uint64_t>(max_terms_)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("ExactSum: more than max_terms (%d) terms were added. Call Clear() at the "
                        "start of each step, or raise max_terms",
                        max_terms_));
  }
  AddFixedPoint(values, fraction_bits_, sums_.data() + offset);
  values_added_ = values_added;
  return absl::OkStatus();
}

void ExactSum::Clear() {
  std::fill(sums_.begin(), sums_.end(), std::int64_t{0});
  values_added_ = 0;
}

absl::Status ExactSum::Read(std::span<float> values, std::size_t offset) const {
  MUSTER_RETURN_IF_ERROR(CheckFits(values.size(), offset, size()));
  // The conversion rounds once; scaling by a power of two is then exact.
  const float step = std::ldexp(1.0F, -fraction_bits_);
  std::ranges::transform(std::span(sums_).subspan(offset, values.size()), values.begin(),
                         [step](std::int64_t sum) { return static_cast<float>(sum) * step; });
  return absl::OkStatus();
}

}  // namespace muster
