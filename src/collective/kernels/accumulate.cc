#include "collective/kernels/accumulate.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "collective/kernels/reduce.h"

// Highway compiles this file once for each instruction set.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/accumulate.cc"
#include <hwy/foreach_target.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// So many sums are not in the cache, and writing past it saves reading what they replace.
constexpr std::size_t kLeastStreamedBytes = std::size_t{1} << 20;

template <typename T>
void AccumulateAs(const T* values, T factor, bool first, T* sums, std::size_t count) {
  const hn::ScalableTag<T> d;
  const std::size_t lanes = hn::Lanes(d);
  const bool streams = first && count * sizeof(T) >= kLeastStreamedBytes;
  const auto one_by_one = [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      sums[i] = first ? values[i] * factor : sums[i] + (values[i] * factor);
    }
  };
  const std::size_t unaligned = (0 - (reinterpret_cast<std::uintptr_t>(sums) / sizeof(T))) % lanes;
  std::size_t i = std::min(unaligned, count);
  one_by_one(0, i);
  for (; i + lanes <= count; i += lanes) {
    const auto term = hn::Mul(hn::LoadU(d, values + i), hn::Set(d, factor));
    if (streams) {
      hn::Stream(term, d, sums + i);
    } else {
      hn::Store(first ? term : hn::Add(hn::Load(d, sums + i), term), d, sums + i);
    }
  }
  if (streams) hwy::FlushStream();
  one_by_one(i, count);
}

void AccumulateHalves(ConstArray values, float factor, bool first, float* sums) {
  std::array<float, 1024> wide;  // NOLINT(*-member-init)
  for (std::size_t at = 0; at < values.count; at += wide.size()) {
    const std::size_t count = std::min(wide.size(), values.count - at);
    Widen(values.type, static_cast<const std::byte*>(values.data) + (2 * at),
          reinterpret_cast<std::byte*>(wide.data()), count);
    AccumulateAs(wide.data(), factor, first, sums + at, count);
  }
}

bool AccumulateOnTarget(ConstArray values, double factor, bool first, Array sums) {
  using enum DataType;
  if (values.type == kFloat64 && sums.type == kFloat64) {
    AccumulateAs(static_cast<const double*>(values.data), factor, first,
                 static_cast<double*>(sums.data), sums.count);
  } else if (values.type == kFloat32 && sums.type == kFloat32) {
    AccumulateAs(static_cast<const float*>(values.data), static_cast<float>(factor), first,
                 static_cast<float*>(sums.data), sums.count);
  } else if ((values.type == kFloat16 || values.type == kBFloat16) && sums.type == kFloat32) {
    AccumulateHalves(values, static_cast<float>(factor), first, static_cast<float*>(sums.data));
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace muster::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster {
namespace {

HWY_EXPORT(AccumulateOnTarget);

}  // namespace

bool Accumulate(ConstArray values, double factor, bool first, Array sums) {
  return HWY_DYNAMIC_DISPATCH(AccumulateOnTarget)(values, factor, first, sums);
}

}  // namespace muster
#endif
