#include "muster/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <new>

#include <absl/strings/str_format.h>

#include "base/status.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/exact_sum.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "base/checks.h"

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The index of the first value that is NaN or has a magnitude of at least `limit`; else `count`.
std::size_t FindOutOfRangeOnTarget(const float* values, std::size_t count, float limit) {
  const hn::ScalableTag<float> floats;
  const std::size_t lanes = hn::Lanes(floats);
  const auto bound = hn::Set(floats, limit);
  std::size_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    const auto first = hn::Lt(hn::Abs(hn::LoadU(floats, values + i)), bound);
    const auto second = hn::Lt(hn::Abs(hn::LoadU(floats, values + i + lanes)), bound);
    if (!hn::AllTrue(floats, hn::And(first, second))) break;
  }
  while (i < count && std::abs(values[i]) < limit) ++i;
  return i;
}

// Few CPUs convert vectors of floats to 64-bit integers, so this rounds by addition. Adding
// 1.5 * 2^52 units to a double rounds it to whole units, and leaves their number in the low bits
// of the result. That holds only below 2^51 units, so it is done twice: in units of 2^32 steps,
// then in single steps for the remainder, which is exact. Returns how many values it added.
template <class Doubles>
std::size_t AddWholeVectors(Doubles doubles, const float* values, std::size_t count,
                            int fraction_bits, std::uint64_t* sums) {
  const hn::Rebind<float, Doubles> floats;
  const hn::RebindToUnsigned<Doubles> words;
  const std::size_t lanes = hn::Lanes(doubles);
  const auto high_bias = hn::Set(doubles, std::ldexp(1.5, 52 + 32 - fraction_bits));
  const auto low_bias = hn::Set(doubles, std::ldexp(1.5, 52 - fraction_bits));
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto value = hn::PromoteTo(doubles, hn::LoadU(floats, values + i));
    const auto high = hn::Add(value, high_bias);
    const auto low = hn::Add(hn::Sub(value, hn::Sub(high, high_bias)), low_bias);
    // The shift drops the bits of the high bias.
    const auto steps = hn::Add(hn::ShiftLeft<32>(hn::BitCast(words, high)),
                               hn::Sub(hn::BitCast(words, low), hn::BitCast(words, low_bias)));
    hn::StoreU(hn::Add(hn::LoadU(words, sums + i), steps), words, sums + i);
  }
  return i;
}

// Adds to each sum the integer nearest to its value times 2^fraction_bits, ties to even. That
// integer must fit in 64 bits. Sums wrap.
void AddOnTarget(const float* values, std::size_t count, int fraction_bits, std::uint64_t* sums) {
  const std::size_t done =
      AddWholeVectors(hn::ScalableTag<double>(), values, count, fraction_bits, sums);
  AddWholeVectors(hn::CappedTag<double, 1>(), values + done, count - done, fraction_bits,
                  sums + done);
}

}  // namespace
}  // namespace muster::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster {
namespace {

HWY_EXPORT(FindOutOfRangeOnTarget);
HWY_EXPORT(AddOnTarget);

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
  const std::size_t index =
      HWY_DYNAMIC_DISPATCH(FindOutOfRangeOnTarget)(values.data(), values.size(), limit_);
  if (index < values.size()) return RefusedValueError(values[index], offset + index, limit_);
  const std::uint64_t values_added = values_added_ + values.size();
  if ((values_added - 1) / size() >= static_cast<std::uint64_t>(max_terms_)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("ExactSum: more than max_terms (%d) terms were added. Call Clear() at the "
                        "start of each step, or raise max_terms",
                        max_terms_));
  }
  auto* const words = reinterpret_cast<std::uint64_t*>(sums_.data() + offset);
  HWY_DYNAMIC_DISPATCH(AddOnTarget)(values.data(), values.size(), fraction_bits_, words);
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
#endif
