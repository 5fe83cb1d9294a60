#include "collective/kernels/reduce.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "collective/kernels/float_modes.h"

// Highway compiles this file once for each instruction set.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/kernels/reduce.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace muster::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Operands = std::span<const std::byte* const>;

// A format says how elements lie in memory, and as what `Lane` they are folded. Highway's own
// 16-bit conversions round differently from one instruction set to the next, so these use integers.

template <typename T>
struct Plain {
  using Lane = T;

  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, std::size_t i) {
    return hn::LoadU(d, reinterpret_cast<const T*>(from) + i);
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, std::byte* to, std::size_t i) {
    hn::StoreU(v, d, reinterpret_cast<T*>(to) + i);
  }
};

// `Bits` converts between float32 lanes and the 16 bits, held in the low half of integer lanes.
template <typename Bits>
struct Halved {
  using Lane = float;

  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, std::size_t i) {
    const hn::Rebind<std::uint16_t, D> halves;
    const hn::Rebind<std::int32_t, D> words;
    const auto bits = hn::LoadU(halves, reinterpret_cast<const std::uint16_t*>(from) + i);
    return Bits::Expand(d, words, hn::PromoteTo(words, bits));
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, std::byte* to, std::size_t i) {
    const hn::Rebind<std::uint16_t, D> halves;
    const hn::Rebind<std::int32_t, D> words;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(words, v)), hn::Set(words, 0x8000));
    const auto bits = hn::Or(sign, Bits::RoundMagnitude(d, words, hn::Abs(v)));
    hn::StoreU(hn::DemoteTo(halves, bits), halves, reinterpret_cast<std::uint16_t*>(to) + i);
  }
};

// Drops the low bits of a positive number, rounding to the nearest and in a tie to the even.
template <int kDropped, typename W>
HWY_INLINE hn::Vec<W> DropBits(W words, hn::Vec<W> v) {
  const auto odd = hn::And(hn::ShiftRight<kDropped>(v), hn::Set(words, 1));
  const auto under_half = hn::Set(words, (1 << (kDropped - 1)) - 1);
  return hn::ShiftRight<kDropped>(hn::Add(hn::Add(v, under_half), odd));
}

struct BFloat16Bits {
  template <typename D, typename W>
  static HWY_INLINE hn::Vec<D> Expand(D d, W /*words*/, hn::Vec<W> bits) {
    const hn::RebindToUnsigned<W> unsigned_words;
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::BitCast(unsigned_words, bits)));
  }
  template <typename D, typename W>
  static HWY_INLINE hn::Vec<W> RoundMagnitude(D /*d*/, W words, hn::Vec<D> magnitude) {
    return DropBits<16>(words, hn::BitCast(words, magnitude));
  }
};

struct Float16Bits {
  static constexpr int kMoreFractionBits = 13;  // In a float32.
  static constexpr std::int32_t kMoreBias = (127 - 15) << 23;
  static constexpr std::int32_t kLeastNormal = 0x0400;
  static constexpr std::int32_t kInfinity = 0x7c00;
  static constexpr std::int32_t kNan = 0x7e00;
  static constexpr float kUnit = 0x1p-24F;  // A subnormal's bits count these.

  template <typename D, typename W>
  static HWY_INLINE hn::Vec<D> Expand(D d, W words, hn::Vec<W> bits) {
    const auto low = hn::And(bits, hn::Set(words, 0x7fff));
    const auto finite = hn::Lt(low, hn::Set(words, kInfinity));
    const auto normal =
        hn::Add(hn::ShiftLeft<kMoreFractionBits>(low),
                hn::IfThenElse(finite, hn::Set(words, kMoreBias), hn::Set(words, 2 * kMoreBias)));
    const auto subnormal = hn::BitCast(words, hn::Mul(hn::ConvertTo(d, low), hn::Set(d, kUnit)));
    const auto magnitude =
        hn::IfThenElse(hn::Lt(low, hn::Set(words, kLeastNormal)), subnormal, normal);
    return hn::CopySignToAbs(hn::BitCast(d, magnitude), BFloat16Bits::Expand(d, words, bits));
  }

  template <typename D, typename W>
  static HWY_INLINE hn::Vec<W> RoundMagnitude(D d, W words, hn::Vec<D> magnitude) {
    const auto bits = hn::BitCast(words, magnitude);
    const auto normal =
        DropBits<kMoreFractionBits>(words, hn::Sub(bits, hn::Set(words, kMoreBias)));
    // The last place of a half is worth kUnit, so the addition does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(words, hn::Add(magnitude, half)), hn::BitCast(words, half));
    const auto tiny = hn::Lt(bits, hn::Set(words, kMoreBias + (kLeastNormal << kMoreFractionBits)));
    const auto rounded =
        hn::IfThenElse(tiny, subnormal, hn::Min(normal, hn::Set(words, kInfinity)));
    return hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(magnitude)), hn::Set(words, kNan),
                          rounded);
  }
};

using Float16 = Halved<Float16Bits>;
using BFloat16 = Halved<BFloat16Bits>;

template <ReduceOp kOp, typename V>
HWY_INLINE V Combine(V a, V b) {
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(a, b);
  } else if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
    // The instructions differ on NaN and on zeros. Equal values differ at most in the sign of a
    // zero, which a maximum keeps if both have it, and a minimum if either does.
    const V chosen = kOp == ReduceOp::kMax
                         ? hn::IfThenElse(hn::Eq(a, b), hn::And(a, b), hn::Max(a, b))
                         : hn::IfThenElse(hn::Eq(a, b), hn::Or(a, b), hn::Min(a, b));
    return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), hn::Add(a, b), chosen);
  } else {
    return kOp == ReduceOp::kMax ? hn::Max(a, b) : hn::Min(a, b);
  }
}

// Which NaN an addition returns depends on the processor, and on an order of operands that the
// compiler is free to swap.
template <typename D>
HWY_INLINE hn::Vec<D> Canonical(D d, hn::Vec<D> v) {
  using T = hn::TFromD<D>;
  return hn::IfThenElse(hn::IsNaN(v), hn::Set(d, std::numeric_limits<T>::quiet_NaN()), v);
}

struct Job {
  Operands operands;
  std::byte* result = nullptr;
  std::size_t begin = 0;
  std::size_t end = 0;
  int divisor = 1;
  std::byte* copy = nullptr;
};

template <ReduceOp kOp, typename D>
HWY_INLINE hn::Vec<D> Finished(D d, hn::Vec<D> folded, int divisor) {
  using T = hn::TFromD<D>;
  if constexpr (std::is_floating_point_v<T>) {
    if (kOp == ReduceOp::kSum && divisor != 1) {
      folded = hn::Div(folded, hn::Set(d, static_cast<T>(divisor)));
    }
    folded = Canonical(d, folded);
  }
  return folded;
}

// Folds whole vectors from `i` on, and returns where it stopped.
template <ReduceOp kOp, typename Format, typename D>
HWY_INLINE std::size_t ReduceVectors(D d, const Job job, std::size_t i) {
  for (; i + hn::Lanes(d) <= job.end; i += hn::Lanes(d)) {
    auto folded = Format::Load(d, job.operands[0], i);
    for (const std::byte* operand : job.operands.subspan(1)) {
      folded = Combine<kOp>(folded, Format::Load(d, operand, i));
    }
    Format::Store(d, Finished<kOp>(d, folded, job.divisor), job.result, i);
  }
  return i;
}

template <typename Format, typename D, typename V>
HWY_INLINE void StoreFour(D d, V v0, V v1, V v2, V v3, std::byte* to, std::size_t i) {
  Format::Store(d, v0, to, i);
  Format::Store(d, v1, to, i + hn::Lanes(d));
  Format::Store(d, v2, to, i + (2 * hn::Lanes(d)));
  Format::Store(d, v3, to, i + (3 * hn::Lanes(d)));
}

// The same for sums, four vectors at a time. Operands mostly lie in another core's cache, and with
// fewer instructions for each line the processor fetches more lines at once.
template <typename Format, typename D, typename Range>
HWY_INLINE std::size_t SumByFours(D d, const Range operands, const Job job, std::size_t i) {
  const std::size_t n = hn::Lanes(d);
  for (; i + (4 * n) <= job.end; i += 4 * n) {
    auto v0 = Format::Load(d, operands[0], i);
    auto v1 = Format::Load(d, operands[0], i + n);
    auto v2 = Format::Load(d, operands[0], i + (2 * n));
    auto v3 = Format::Load(d, operands[0], i + (3 * n));
    for (std::size_t k = 1; k < operands.size(); ++k) {
      v0 = hn::Add(v0, Format::Load(d, operands[k], i));
      v1 = hn::Add(v1, Format::Load(d, operands[k], i + n));
      v2 = hn::Add(v2, Format::Load(d, operands[k], i + (2 * n)));
      v3 = hn::Add(v3, Format::Load(d, operands[k], i + (3 * n)));
    }
    if constexpr (std::is_floating_point_v<hn::TFromD<D>>) {
      const auto all = hn::Add(hn::Add(v0, v1), hn::Add(v2, v3));
      if (job.divisor != 1 || !hn::AllFalse(d, hn::IsNaN(all))) {
        v0 = Finished<ReduceOp::kSum>(d, v0, job.divisor);
        v1 = Finished<ReduceOp::kSum>(d, v1, job.divisor);
        v2 = Finished<ReduceOp::kSum>(d, v2, job.divisor);
        v3 = Finished<ReduceOp::kSum>(d, v3, job.divisor);
      }
    }
    StoreFour<Format>(d, v0, v1, v2, v3, job.result, i);
    if (job.copy != nullptr) StoreFour<Format>(d, v0, v1, v2, v3, job.copy, i);
  }
  return i;
}

// This and the kernels that call it return the element up to which they have written the copy.
template <ReduceOp kOp, typename Format>
HWY_NOINLINE std::size_t ReduceAs(const Job& job) {
  using T = typename Format::Lane;
  const hn::ScalableTag<T> wide;
  std::size_t i = job.begin;
  // Only sums are common enough to be worth the code. A copy of known length stays in registers.
  if constexpr (kOp == ReduceOp::kSum) {
    const Operands all = job.operands;
    i = all.size() == 2 ? SumByFours<Format>(wide, std::array{all[0], all[1]}, job, i)
                        : SumByFours<Format>(wide, all, job, i);
  }
  ReduceVectors<kOp, Format>(hn::CappedTag<T, 1>(), job, ReduceVectors<kOp, Format>(wide, job, i));
  return i;
}

template <typename Format>
std::size_t ReduceFloats(ReduceOp op, const Job& job) {
  if (op == ReduceOp::kSum) return ReduceAs<ReduceOp::kSum, Format>(job);
  if (op == ReduceOp::kMax) return ReduceAs<ReduceOp::kMax, Format>(job);
  if (op == ReduceOp::kMin) return ReduceAs<ReduceOp::kMin, Format>(job);
  return ReduceAs<ReduceOp::kProduct, Format>(job);
}

// Not every instruction set multiplies every width, and none divides.
template <typename Unsigned>
HWY_NOINLINE void MultiplyIntegers(const Job& job) {
  for (std::size_t i = job.begin; i < job.end; ++i) {
    std::uint64_t product = 1;
    for (const std::byte* operand : job.operands) {
      product *= reinterpret_cast<const Unsigned*>(operand)[i];
    }
    reinterpret_cast<Unsigned*>(job.result)[i] = static_cast<Unsigned>(product);
  }
}

template <typename T>
void DivideIntegers(const Job& job) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  for (T& value : std::span(reinterpret_cast<T*>(job.result), job.end).subspan(job.begin)) {
    value = static_cast<T>(value / static_cast<Wide>(job.divisor));
  }
}

template <typename T>
std::size_t ReduceIntegers(ReduceOp op, const Job& job) {
  // Unsigned arithmetic wraps, and gives the same bits.
  using Unsigned = std::make_unsigned_t<T>;
  if (op == ReduceOp::kMax) return ReduceAs<ReduceOp::kMax, Plain<T>>(job);
  if (op == ReduceOp::kMin) return ReduceAs<ReduceOp::kMin, Plain<T>>(job);
  if (op == ReduceOp::kProduct) {
    MultiplyIntegers<Unsigned>(job);
    return job.begin;
  }
  const std::size_t copied = ReduceAs<ReduceOp::kSum, Plain<Unsigned>>(job);
  if (job.divisor == 1) return copied;
  DivideIntegers<T>(job);
  return job.begin;
}

void ReduceOnTarget(const ReduceSpec& spec, Operands operands, std::byte* result, std::size_t begin,
                    std::size_t end, std::byte* copy) {
  // By DataType's number.
  static constexpr std::array kKernels = {
      ReduceIntegers<std::uint8_t>,  ReduceFloats<Plain<float>>,   ReduceFloats<Plain<double>>,
      ReduceIntegers<std::int64_t>,  ReduceFloats<Float16>,        ReduceFloats<BFloat16>,
      ReduceIntegers<std::int8_t>,   ReduceIntegers<std::int32_t>, ReduceIntegers<std::uint32_t>,
      ReduceIntegers<std::uint64_t>, ReduceIntegers<std::int16_t>, ReduceIntegers<std::uint16_t>};
  const std::size_t copied = kKernels[static_cast<std::size_t>(spec.type)](
      spec.op, {operands, result, begin, end, spec.divisor, copy});
  if (copy == nullptr) return;
  const std::size_t width = SizeOf(spec.type);
  std::memcpy(copy + (copied * width), result + (copied * width), (end - copied) * width);
}

template <typename From, typename To, typename D>
HWY_INLINE std::size_t ConvertVectors(D d, const std::byte* from, std::byte* to, std::size_t i,
                                      std::size_t end) {
  for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) {
    To::Store(d, Canonical(d, From::Load(d, from, i)), to, i);
  }
  return i;
}

template <typename From, typename To>
void Convert(const std::byte* from, std::byte* to, std::size_t count) {
  const std::size_t i = ConvertVectors<From, To>(hn::ScalableTag<float>(), from, to, 0, count);
  ConvertVectors<From, To>(hn::CappedTag<float, 1>(), from, to, i, count);
}

void WidenOnTarget(DataType type, const std::byte* from, std::byte* to, std::size_t count) {
  if (type == DataType::kFloat16) return Convert<Float16, Plain<float>>(from, to, count);
  Convert<BFloat16, Plain<float>>(from, to, count);
}

void NarrowOnTarget(DataType type, const std::byte* from, std::byte* to, std::size_t count) {
  if (type == DataType::kFloat16) return Convert<Plain<float>, Float16>(from, to, count);
  Convert<Plain<float>, BFloat16>(from, to, count);
}

}  // namespace
}  // namespace muster::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace muster {
namespace {

HWY_EXPORT(ReduceOnTarget);
HWY_EXPORT(WidenOnTarget);
HWY_EXPORT(NarrowOnTarget);

}  // namespace

void ReduceElements(const ReduceSpec& spec, std::span<const std::byte* const> operands,
                    std::byte* result, std::size_t begin, std::size_t end, std::byte* copy) {
  if (begin >= end) return;
  const DefaultFloatModes modes;
  HWY_DYNAMIC_DISPATCH(ReduceOnTarget)(spec, operands, result, begin, end, copy);
}

void Widen(DataType type, const std::byte* from, std::byte* to, std::size_t count) {
  const DefaultFloatModes modes;
  HWY_DYNAMIC_DISPATCH(WidenOnTarget)(type, from, to, count);
}

void Narrow(DataType type, const std::byte* from, std::byte* to, std::size_t count) {
  const DefaultFloatModes modes;
  HWY_DYNAMIC_DISPATCH(NarrowOnTarget)(type, from, to, count);
}

}  // namespace muster
#endif
