#include "oracle.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <sstream>

#include <absl/strings/str_format.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

namespace muster::test {
namespace {

// A 16-bit float, by its definition.
struct HalfFormat {
  int fraction_bits;
  int bias;

  std::uint64_t infinity() const { return std::uint64_t{(2U * bias) + 1} << fraction_bits; }

  double Decode(std::uint64_t bits) const {
    const std::uint64_t magnitude = bits & 0x7fff;
    const std::uint64_t one = std::uint64_t{1} << fraction_bits;
    const auto exponent = static_cast<int>(magnitude / one);
    double value = std::ldexp((magnitude % one) + (exponent > 0 ? one : 0),
                              std::max(exponent, 1) - bias - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? INFINITY : NAN;
    return bits >= 0x8000 ? -value : value;
  }

  std::uint64_t Encode(double value) const {
    if (std::isnan(value)) return infinity() | (std::uint64_t{1} << (fraction_bits - 1));
    const std::uint64_t sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity();
    const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
    const auto steps = static_cast<std::uint64_t>(
        std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent)));
    const auto below = static_cast<std::uint64_t>(exponent + bias - 1) << fraction_bits;
    return sign | std::min(below + steps, infinity());
  }
};

HalfFormat FormatOf(DataType type) {
  return type == DataType::kFloat16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
}

std::uint64_t Ones(std::size_t count) { return ~std::uint64_t{0} >> (64 - count); }

bool IsSigned(DataType type) { return NameOf(type)[0] == 'i'; }

// `T` is the type in which the contract computes.
template <typename T>
T ReduceNumbers(std::span<const Values> inputs, ReduceOp op, std::size_t first, std::size_t i) {
  auto a = static_cast<T>(inputs[first].number(i));
  for (std::size_t step = 1; step < inputs.size(); ++step) {
    const auto b = static_cast<T>(inputs[(first + step) % inputs.size()].number(i));
    const bool a_is_less = a < b || (a == b && std::signbit(a));
    if (op == ReduceOp::kProduct) {
      a *= b;
    } else if (op == ReduceOp::kSum || op == ReduceOp::kAverage || std::isnan(a) || std::isnan(b)) {
      a += b;
    } else {
      a = a_is_less == (op == ReduceOp::kMin) ? a : b;
    }
  }
  return op == ReduceOp::kAverage ? a / static_cast<T>(inputs.size()) : a;
}

std::uint64_t ReduceIntegers(std::span<const Values> inputs, ReduceOp op, std::size_t i) {
  const DataType type = inputs[0].type();
  const auto value = [type](std::uint64_t bits) -> __int128 {
    const std::size_t unused = 64 - (8 * SizeOf(type));
    if (IsSigned(type)) return static_cast<std::int64_t>(bits << unused) >> unused;
    return (bits << unused) >> unused;
  };
  std::uint64_t a = inputs[0].bits(i);
  for (const Values& input : inputs.subspan(1)) {
    const std::uint64_t b = input.bits(i);
    if (op == ReduceOp::kMin || op == ReduceOp::kMax) {
      a = (value(a) < value(b)) == (op == ReduceOp::kMin) ? a : b;
    } else {
      a = op == ReduceOp::kProduct ? a * b : a + b;
    }
  }
  return op == ReduceOp::kAverage ? static_cast<std::uint64_t>(value(a) / std::ssize(inputs)) : a;
}

void Draw(Values& values, std::size_t i, std::mt19937_64& random) {
  const std::uint64_t choice = random();
  const std::uint64_t top = std::uint64_t{1} << ((8 * SizeOf(values.type())) - 1);
  // Awkward bits are so for integers and floats alike: zeros, extremes, subnormals and NaNs.
  const std::array<std::uint64_t, 8> awkward = {0, top,     top - 1,  ~0UL,
                                                1, top + 1, random(), random()};
  if (choice % 16 == 0) {
    values.set_bits(i, awkward[(choice / 16) % awkward.size()]);
  } else if (!IsFloat(values.type())) {
    values.set_bits(i, random() | (i % 2));  // A product of many even numbers is zero.
  } else if (i % 13 == 5) {
    // Some columns hold only zeros, or their sign would hardly ever decide anything.
    values.set_number(i, choice % 3 == 0 ? 0.0 : -0.0);
  } else if (choice % 97 == 1) {
    values.set_number(i, choice % 2 == 0 ? HUGE_VAL : -HUGE_VAL);
  } else {
    const auto fraction = static_cast<double>(static_cast<std::int64_t>(random()));
    values.set_number(i, std::ldexp(fraction, static_cast<int>(choice % 7) - 65));
  }
}

}  // namespace

Values::Values(DataType type, std::size_t count)
    : type_(type), count_(count), words_(((count * SizeOf(type)) / 8) + 1) {}

// By whole words, as the sanitizers make a call of memcpy slow.
std::uint64_t Values::bits(std::size_t i) const {
  const std::size_t width = 8 * SizeOf(type_);
  return (words_[i * width / 64] >> (i * width % 64)) & Ones(width);
}

void Values::set_bits(std::size_t i, std::uint64_t bits) {
  const std::size_t width = 8 * SizeOf(type_);
  const std::size_t shift = i * width % 64;
  std::uint64_t& word = words_[i * width / 64];
  word = (word & ~(Ones(width) << shift)) | ((bits & Ones(width)) << shift);
}

double Values::number(std::size_t i) const {
  if (type_ == DataType::kFloat64) return std::bit_cast<double>(bits(i));
  if (type_ == DataType::kFloat32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits(i)));
  return FormatOf(type_).Decode(bits(i));
}

void Values::set_number(std::size_t i, double number) {
  if (std::isnan(number)) number = std::numeric_limits<double>::quiet_NaN();
  if (type_ == DataType::kFloat64) return set_bits(i, std::bit_cast<std::uint64_t>(number));
  if (type_ == DataType::kFloat32) {
    return set_bits(i, std::bit_cast<std::uint32_t>(static_cast<float>(number)));
  }
  set_bits(i, FormatOf(type_).Encode(number));
}

Array Values::part(std::size_t begin, std::size_t count) {
  return {data() + (begin * SizeOf(type_)), count, type_};
}

Values Values::Slice(std::size_t begin, std::size_t count) const {
  Values slice(type_, count);
  std::memcpy(slice.data(), reinterpret_cast<const char*>(words_.data()) + (begin * SizeOf(type_)),
              count * SizeOf(type_));
  return slice;
}

bool IsFloat(DataType type) {
  using enum DataType;
  return type == kFloat16 || type == kBFloat16 || type == kFloat32 || type == kFloat64;
}

std::vector<Values> DrawInputs(int ranks, DataType type, std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Values> inputs(ranks, Values(type, count));
  for (Values& input : inputs) {
    for (std::size_t i = 0; i < count; ++i) Draw(input, i, random);
  }
  return inputs;
}

std::vector<Values> DrawExactInputs(int ranks, DataType type, std::size_t count,
                                    std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Values> inputs(ranks, Values(type, count));
  for (Values& input : inputs) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t choice = random();
      input.set_number(i, std::ldexp(choice % 2 == 0 ? 1 : -1, static_cast<int>(choice % 9) - 6));
    }
  }
  return inputs;
}

void ReduceElement(std::span<const Values> inputs, ReduceOp op, std::size_t first, std::size_t i,
                   Values& result) {
  if (!IsFloat(result.type())) return result.set_bits(i, ReduceIntegers(inputs, op, i));
  result.set_number(i, result.type() == DataType::kFloat64
                           ? ReduceNumbers<double>(inputs, op, first, i)
                           : ReduceNumbers<float>(inputs, op, first, i));
}

std::vector<std::size_t> ChunkLengths(std::size_t count, std::size_t ranks) {
  std::vector<std::size_t> lengths(ranks, count / ranks);
  for (std::size_t chunk = 0; chunk < count % ranks; ++chunk) ++lengths[chunk];
  return lengths;
}

Values Reduced(std::span<const Values> inputs, ReduceOp op) {
  Values result(inputs[0].type(), inputs[0].size());
  std::size_t chunk = 0;
  std::size_t i = 0;
  for (const std::size_t length : ChunkLengths(result.size(), inputs.size())) {
    for (const std::size_t end = i + length; i < end; ++i)
      ReduceElement(inputs, op, chunk, i, result);
    ++chunk;
  }
  return result;
}

testing::AssertionResult SameBits(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the lengths differ";
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (actual.bits(i) == expected.bits(i)) continue;
    return testing::AssertionFailure()
           << absl::StrFormat("element %d of %d %s is %#x, not %#x", i, expected.size(),
                              NameOf(expected.type()), actual.bits(i), expected.bits(i));
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Holds(int cases, const std::function<void()>& property) {
  rc::detail::TestListenerAdapter quiet;
  const rc::detail::TestResult result = rc::detail::checkTestable(
      [&property] { property(); }, rc::detail::TestMetadata(),
      rc::detail::TestParams{.seed = 1, .maxSuccess = cases, .disableShrinking = true}, quiet);
  if (result.is<rc::detail::SuccessResult>()) return testing::AssertionSuccess();
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  return testing::AssertionFailure() << report.str();
}

}  // namespace muster::test
