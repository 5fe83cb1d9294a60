#include "collective/kernels/fixed_point.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/fixed_point.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Returns how many values it has looked at.
template <class Floats>
std::size_t ScanWholeVectors(Floats floats, const float* values, std::size_t count,
                             MagnitudeRange range, std::int32_t& smallest, std::int32_t& largest) {
  const hn::RebindToSigned<Floats> words;
  const std::size_t lanes = hn::Lanes(floats);
  const auto least = hn::Set(words, range.least);
  const auto last = hn::Set(words, range.last);
  auto low = hn::Set(words, smallest);
  auto high = hn::Set(words, largest);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto any = hn::BitCast(words, hn::Abs(hn::LoadU(floats, values + i)));
    const auto bits = hn::IfThenZeroElse(hn::Gt(any, last), any);
    low = hn::Min(low, hn::IfThenElse(hn::Lt(bits, least), low, bits));
    high = hn::Max(high, bits);
  }
  smallest = hn::GetLane(hn::MinOfLanes(words, low));
  largest = hn::GetLane(hn::MaxOfLanes(words, high));
  return i;
}

Magnitudes MagnitudesOnTarget(const float* values, std::size_t count, MagnitudeRange range) {
  auto smallest = std::bit_cast<std::int32_t>(std::numeric_limits<float>::infinity());
  std::int32_t largest = 0;
  const std::size_t done =
      ScanWholeVectors(hn::ScalableTag<float>(), values, count, range, smallest, largest);
  ScanWholeVectors(hn::CappedTag<float, 1>(), values + done, count - done, range, smallest,
                   largest);
  return {std::bit_cast<float>(smallest), std::bit_cast<float>(largest)};
}

// Few CPUs convert vectors of floats to 64-bit integers, so this rounds by addition. Adding
// 1.5 * 2^52 units to a double rounds it to whole units, and leaves their number in the low bits
// of the result. That holds only below 2^51 units, so it is done twice: in units of 2^32 steps,
// then in single steps for the remainder, which is exact. Returns how many values it added.
template <class Doubles>
std::size_t AddWholeVectors(Doubles doubles, const float* values, std::size_t count,
                            int fraction_bits, MagnitudeRange range, bool replace,
                            std::uint64_t* sums) {
  const hn::Rebind<float, Doubles> floats;
  const hn::Rebind<std::int32_t, Doubles> halves;
  const auto least = hn::Set(halves, range.least);
  const auto last = hn::Set(halves, range.last);
  const hn::RebindToUnsigned<Doubles> words;
  const std::size_t lanes = hn::Lanes(doubles);
  const auto high_bias = hn::Set(doubles, std::ldexp(1.5, 52 + 32 - fraction_bits));
  const auto low_bias = hn::Set(doubles, std::ldexp(1.5, 52 - fraction_bits));
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto any = hn::LoadU(floats, values + i);
    const auto bits = hn::BitCast(halves, hn::Abs(any));
    const auto outside = hn::RebindMask(floats, hn::Or(hn::Lt(bits, least), hn::Gt(bits, last)));
    const auto value = hn::PromoteTo(doubles, hn::IfThenZeroElse(outside, any));
    const auto high = hn::Add(value, high_bias);
    const auto low = hn::Add(hn::Sub(value, hn::Sub(high, high_bias)), low_bias);
    // The shift drops the bits of the high bias.
    const auto steps = hn::Add(hn::ShiftLeft<32>(hn::BitCast(words, high)),
                               hn::Sub(hn::BitCast(words, low), hn::BitCast(words, low_bias)));
    hn::StoreU(replace ? steps : hn::Add(hn::LoadU(words, sums + i), steps), words, sums + i);
  }
  return i;
}

void AddOnTarget(const float* values, std::size_t count, int fraction_bits, MagnitudeRange range,
                 bool replace, std::uint64_t* sums) {
  const std::size_t done = AddWholeVectors(hn::ScalableTag<double>(), values, count, fraction_bits,
                                           range, replace, sums);
  AddWholeVectors(hn::CappedTag<double, 1>(), values + done, count - done, fraction_bits, range,
                  replace, sums + done);
}

void ReadOnTarget(const std::int64_t* sums, std::size_t count, double unit, float* values) {
  std::size_t i = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128  // These never round to infinity.
  const hn::ScalableTag<double> doubles;
  const hn::RebindToSigned<decltype(doubles)> words;
  const hn::Rebind<float, decltype(doubles)> floats;
  for (; i + hn::Lanes(doubles) <= count; i += hn::Lanes(doubles)) {
    const auto wide = hn::ConvertTo(doubles, hn::LoadU(words, sums + i));
    hn::StoreU(hn::DemoteTo(floats, hn::Mul(wide, hn::Set(doubles, unit))), floats, values + i);
  }
#endif
  for (; i < count; ++i) values[i] = static_cast<float>(static_cast<double>(sums[i]) * unit);
}

}  // namespace
}  // namespace muster::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster {
namespace {

HWY_EXPORT(MagnitudesOnTarget);
HWY_EXPORT(AddOnTarget);
HWY_EXPORT(ReadOnTarget);

}  // namespace

Magnitudes MagnitudesOf(std::span<const float> values, MagnitudeRange range) {
  return HWY_DYNAMIC_DISPATCH(MagnitudesOnTarget)(values.data(), values.size(), range);
}

void AddFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums,
                   MagnitudeRange range, bool replaced) {
  auto* const words = reinterpret_cast<std::uint64_t*>(sums);
  HWY_DYNAMIC_DISPATCH(AddOnTarget)
  (values.data(), values.size(), fraction_bits, range, replaced, words);
}

void FromFixedPoint(std::span<const std::int64_t> sums, double unit, float* values) {
  HWY_DYNAMIC_DISPATCH(ReadOnTarget)(sums.data(), sums.size(), unit, values);
}

void FromFixedPoint(std::span<const std::int64_t> sums, double unit, double* values) {
  std::ranges::transform(sums, values,
                         [unit](std::int64_t sum) { return static_cast<double>(sum) * unit; });
}

}  // namespace muster
#endif
