#include "collective/kernels/fixed_point.h"

#include <cmath>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/fixed_point.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

std::size_t FindOutOfRangeKernel(const float* values, std::size_t count, float limit) {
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

void AddKernel(const float* values, std::size_t count, int fraction_bits, std::uint64_t* sums) {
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

HWY_EXPORT(FindOutOfRangeKernel);
HWY_EXPORT(AddKernel);

std::size_t FindOutOfRange(std::span<const float> values, float limit) {
  return HWY_DYNAMIC_DISPATCH(FindOutOfRangeKernel)(values.data(), values.size(), limit);
}

void AddFixedPoint(std::span<const float> values, int fraction_bits, std::int64_t* sums) {
  auto* words = reinterpret_cast<std::uint64_t*>(sums);
  HWY_DYNAMIC_DISPATCH(AddKernel)(values.data(), values.size(), fraction_bits, words);
}

}  // namespace muster
#endif
