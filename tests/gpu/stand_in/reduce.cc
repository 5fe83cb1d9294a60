#include "reduce.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace muster::stand_in {
namespace {

struct Bfloat16 {
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = wide + 0x7fff + ((wide >> 16) & 1);
    bits = static_cast<std::uint16_t>((std::isnan(value) ? wide : rounded) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

  std::uint16_t bits;
};

template <typename T>
T Combine(Reduction reduction, T a, T b) {
  if (reduction == Reduction::kProduct) return static_cast<T>(a * b);
  if (reduction == Reduction::kMax) return std::max(a, b);
  if (reduction == Reduction::kMin) return std::min(a, b);
  return static_cast<T>(a + b);
}

template <typename Stored, typename Wide = Stored>
void ReduceAs(Reduction reduction, const std::byte* bytes, int ranks, std::size_t count,
              std::byte* result) {
  const auto* terms = reinterpret_cast<const Stored*>(bytes);
  for (std::size_t i = 0; i < count; ++i) {
    auto total = static_cast<Wide>(terms[i]);
    for (int rank = 1; rank < ranks; ++rank) {
      total = Combine(reduction, total, static_cast<Wide>(terms[(rank * count) + i]));
    }
    if (reduction == Reduction::kAverage)
      total = static_cast<Wide>(total / static_cast<Wide>(ranks));
    reinterpret_cast<Stored*>(result)[i] = static_cast<Stored>(total);
  }
}

}  // namespace

std::size_t SizeOf(Type type) {
  constexpr std::array<std::size_t, 12> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes.at(static_cast<std::size_t>(type));
}

void Reduce(Type type, Reduction reduction, const std::byte* terms, int ranks, std::size_t count,
            std::byte* result) {
  constexpr std::array kByType = {ReduceAs<std::int8_t>,     ReduceAs<std::uint8_t>,
                                  ReduceAs<std::int32_t>,    ReduceAs<std::uint32_t>,
                                  ReduceAs<std::int64_t>,    ReduceAs<std::uint64_t>,
                                  ReduceAs<_Float16, float>, ReduceAs<float>,
                                  ReduceAs<double>,          ReduceAs<Bfloat16, float>};
  kByType.at(static_cast<std::size_t>(type))(reduction, terms, ranks, count, result);
}

}  // namespace muster::stand_in
