#include "collective/kernels/accumulate.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "collective/kernels/reduce.h"

namespace muster {
namespace {

// Memory sets the pace, so wider vectors than the compiler's would gain nothing.
template <typename T>
void AccumulateAs(const T* values, T factor, bool first, T* sums, std::size_t count) {
  if (first) {
    for (std::size_t i = 0; i < count; ++i) sums[i] = values[i] * factor;
  } else {
    for (std::size_t i = 0; i < count; ++i) sums[i] += values[i] * factor;
  }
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

}  // namespace

bool Accumulate(ConstArray values, double factor, bool first, Array sums) {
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

}  // namespace muster
