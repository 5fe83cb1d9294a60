#include "collective/kernels/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "collective/kernels/float_modes.h"

// Highway compiles this file once for each instruction set.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/quantize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr float kLevels = 127;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// As integers, magnitudes are in order, and NaN is above them all.
float LargestMagnitude(const float* values, std::size_t count) {
  const hn::ScalableTag<float> d;
  const hn::RebindToSigned<decltype(d)> words;
  auto largest = hn::Zero(words);
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    largest = hn::Max(largest, hn::BitCast(words, hn::Abs(hn::LoadU(d, values + i))));
  }
  std::int32_t bits = hn::GetLane(hn::MaxOfLanes(words, largest));
  for (; i < count; ++i) bits = std::max(bits, std::bit_cast<std::int32_t>(std::fabs(values[i])));
  return std::bit_cast<float>(bits);
}

// These two divide, as a reciprocal would overflow at one end of the range or the other.

template <typename D>
HWY_INLINE std::size_t Encode(D d, const float* values, float largest, std::int8_t* levels,
                              std::size_t i, std::size_t end) {
  const hn::Rebind<std::int8_t, D> bytes;
  const hn::RebindToSigned<D> words;
  // Its last place is worth one, so adding it rounds, alike on every instruction set.
  const auto rounder = hn::Set(d, 0x1.8p23F);
  for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
    const auto fraction = hn::Div(hn::LoadU(d, values + i), hn::Set(d, largest));
    const auto shifted = hn::Add(hn::Mul(fraction, hn::Set(d, kLevels)), rounder);
    const auto level = hn::Sub(hn::BitCast(words, shifted), hn::BitCast(words, rounder));
    hn::StoreU(hn::DemoteTo(bytes, level), bytes, levels + i);
  }
  return i;
}

template <typename D>
HWY_INLINE std::size_t Decode(D d, const std::int8_t* levels, float largest, const float* addends,
                              float* values, std::size_t i, std::size_t end) {
  const hn::Rebind<std::int8_t, D> bytes;
  const hn::RebindToSigned<D> words;
  for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
    const auto level = hn::ConvertTo(d, hn::PromoteTo(words, hn::LoadU(bytes, levels + i)));
    auto value = hn::Mul(hn::Div(level, hn::Set(d, kLevels)), hn::Set(d, largest));
    if (addends != nullptr) value = hn::Add(hn::LoadU(d, addends + i), value);
    hn::StoreU(value, d, values + i);
  }
  return i;
}

void QuantizeOnTarget(const float* values, std::size_t count, std::byte* blocks) {
  for (std::size_t first = 0; first < count; first += kQuantizedBlock) {
    const std::size_t length = std::min(kQuantizedBlock, count - first);
    const float largest = LargestMagnitude(values + first, length);
    std::byte* block = blocks + QuantizedBytes(first);
    std::memcpy(block, &largest, sizeof largest);
    auto* levels = reinterpret_cast<std::int8_t*>(block + sizeof largest);
    if (largest == 0 || !std::isfinite(largest)) {
      std::fill_n(levels, length, 0);
      continue;
    }
    const std::size_t i =
        Encode(hn::ScalableTag<float>(), values + first, largest, levels, 0, length);
    Encode(hn::CappedTag<float, 1>(), values + first, largest, levels, i, length);
  }
}

void DequantizeOnTarget(const std::byte* blocks, std::size_t count, const float* addends,
                        float* values) {
  for (std::size_t first = 0; first < count; first += kQuantizedBlock) {
    const std::size_t length = std::min(kQuantizedBlock, count - first);
    const std::byte* block = blocks + QuantizedBytes(first);
    float largest = 0;
    std::memcpy(&largest, block, sizeof largest);
    if (!std::isfinite(largest)) {
      std::fill_n(values + first, length, kNan);
      continue;
    }
    const auto* levels = reinterpret_cast<const std::int8_t*>(block + sizeof largest);
    const float* added = addends != nullptr ? addends + first : nullptr;
    const std::size_t i =
        Decode(hn::ScalableTag<float>(), levels, largest, added, values + first, 0, length);
    Decode(hn::CappedTag<float, 1>(), levels, largest, added, values + first, i, length);
  }
}

}  // namespace
}  // namespace muster::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster {
namespace {

HWY_EXPORT(QuantizeOnTarget);
HWY_EXPORT(DequantizeOnTarget);

}  // namespace

void Quantize(const float* values, std::size_t count, std::byte* blocks) {
  const DefaultFloatModes modes;
  HWY_DYNAMIC_DISPATCH(QuantizeOnTarget)(values, count, blocks);
}

void Dequantize(const std::byte* blocks, std::size_t count, const float* addends, float* values) {
  const DefaultFloatModes modes;
  HWY_DYNAMIC_DISPATCH(DequantizeOnTarget)(blocks, count, addends, values);
}

}  // namespace muster
#endif
