#include "collective/kernels/scaled_sum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/status.h"
#include "collective/kernels/fixed_point.h"

namespace muster {
namespace {

// Each scale serves so many of a float's exponents. With fewer, more tensors would need two.
constexpr int kExponentsPerScale = 12;
constexpr int kExponentBias = 127;
constexpr int kMantissaBits = 23;
// The sum at this scale has three counts: of infinities, of negative ones, and of NaNs.
constexpr int kNotFinite = 2 * kExponentBias / kExponentsPerScale + 1;
constexpr int kScales = kNotFinite + 1;
constexpr int kCountBits = 21;

// A value that would keep fewer bits goes to a finer scale...
constexpr int kLeastBits = 12;
// ...if it is large enough to have a square in float32, as Adam needs.
constexpr float kLeastThatTrains = 0x1p-64F;

int ScaleOf(float largest) {
  return (std::bit_cast<std::int32_t>(largest) >> kMantissaBits) / kExponentsPerScale;
}

std::int64_t CountOf(float value) {
  if (std::isfinite(value)) return 0;
  if (std::isnan(value)) return std::int64_t{1} << (2 * kCountBits);
  return value > 0 ? 1 : std::int64_t{1} << kCountBits;
}

double ValueOfCounts(std::int64_t counts) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (counts == 0) return 0;
  if (counts <= ScaledSum::kMaxTerms) return kInfinity;
  const bool only_negative = (counts & ~(ScaledSum::kMaxTerms << kCountBits)) == 0;
  return only_negative ? -kInfinity : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

absl::StatusOr<ScaledSum> ScaledSum::Create(const std::vector<std::size_t>& sizes,
                                            std::int64_t max_terms,
                                            std::pmr::memory_resource* memory) {
  MUSTER_RETURN_IF_ERROR(
      CheckRange("the number of terms in an exact sum", max_terms, 1, kMaxTerms));
  ScaledSum sum;
  for (const std::size_t size : sizes) {
    sum.tensors_.push_back({size, sum.size_, {}});
    sum.size_ += size;
  }
  sum.term_bits_ = 63 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(max_terms - 1)));
  sum.scales_ = std::make_shared<std::vector<std::uint8_t>>(sizes.size() * kScales);
  sum.sums_ = std::make_shared<Sums>(sum.size_, memory);
  return sum;
}

int ScaledSum::FractionBits(int scale) const {
  return term_bits_ - ((scale + 1) * kExponentsPerScale - kExponentBias);
}

std::pair<std::int64_t*, bool> ScaledSum::SumsAt(std::size_t tensor, int scale) {
  auto& [size, first, parts] = tensors_[tensor];
  const auto part = std::ranges::find(parts, scale, &Part::scale);
  if (part != parts.end()) return {sums_->data() + part->offset, false};
  (*scales_)[tensor * kScales + scale] = 1;
  const std::size_t offset = parts.empty() ? first : sums_->size();
  if (!parts.empty()) {
    // Growing by itself, the vector would double.
    if (sums_->capacity() < offset + size) sums_->reserve(offset + size + size_ / 8);
    sums_->resize(offset + size);
  }
  parts.push_back({scale, offset});
  return {sums_->data() + offset, true};
}

absl::Status ScaledSum::Add(std::size_t tensor, std::span<const float> values) {
  if (tensor >= tensors_.size() || values.size() != tensors_[tensor].size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the exact sum has no tensor %d of %d elements", tensor, values.size()));
  }
  for (MagnitudeRange rest;;) {
    const auto [smallest, largest] = MagnitudesOf(values, rest.From(kLeastThatTrains));
    if (largest == 0) return absl::OkStatus();
    const int scale = std::isfinite(largest) ? ScaleOf(largest) : kNotFinite;
    const auto [sums, is_new] = SumsAt(tensor, scale);
    if (scale == kNotFinite) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        sums[i] = (is_new ? 0 : sums[i]) + CountOf(values[i]);
      }
      rest = rest.Below(std::numeric_limits<float>::infinity());
      continue;
    }
    const int bits = FractionBits(scale);
    const double bound = std::ldexp(1.0, kLeastBits - bits);
    const bool takes_all = smallest >= bound;
    AddFixedPoint(values, bits, sums, takes_all ? rest : rest.From(static_cast<float>(bound)),
                  is_new);
    if (takes_all) return absl::OkStatus();
    rest = rest.Below(static_cast<float>(bound));
  }
}

void ScaledSum::Align() {
  std::vector<std::int64_t> others;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    auto& [size, first, parts] = tensors_[index];
    const std::vector<Part> own = std::exchange(parts, {});
    const auto own_sums = [&](int scale) -> std::int64_t* {
      const auto part = std::ranges::find(own, scale, &Part::scale);
      return part != own.end() ? sums_->data() + part->offset : nullptr;
    };
    for (int scale = kNotFinite; scale >= 0; --scale) {
      if ((*scales_)[index * kScales + scale] == 0) continue;
      parts.push_back({scale, parts.empty() ? first : size_ + others.size()});
      if (parts.size() == 1) continue;
      others.resize(others.size() + size);
      if (const std::int64_t* sums = own_sums(scale)) {
        std::copy_n(sums, size, others.data() + others.size() - size);
      }
    }
    if (!own.empty() && own[0].scale == parts[0].scale) continue;
    if (const std::int64_t* sums = own.empty() ? nullptr : own_sums(parts[0].scale)) {
      std::copy_n(sums, size, sums_->data() + first);
    } else {
      std::fill_n(sums_->data() + first, size, 0);
    }
  }
  sums_->resize(size_);
  sums_->reserve(size_ + others.size());
  sums_->insert(sums_->end(), others.begin(), others.end());
}

template <typename Real>
void ScaledSum::ReadTensor(const Tensor& tensor, double divisor, Real* values) const {
  const auto unit = [&](const Part& part) {
    return std::ldexp(1 / divisor, -FractionBits(part.scale));
  };
  if (tensor.parts.size() == 1 && tensor.parts[0].scale != kNotFinite) {
    return FromFixedPoint({sums_->data() + tensor.offset, tensor.size}, unit(tensor.parts[0]),
                          values);
  }
  constexpr std::size_t kBlock = 1024;
  for (std::size_t at = 0; at < tensor.size; at += kBlock) {
    const std::size_t count = std::min(kBlock, tensor.size - at);
    std::array<double, kBlock> totals = {};
    for (const Part& part : tensor.parts) {
      const std::int64_t* sums = sums_->data() + part.offset + at;
      const double step = unit(part);
      for (std::size_t i = 0; i < count; ++i) {
        totals[i] +=
            part.scale == kNotFinite ? ValueOfCounts(sums[i]) : static_cast<double>(sums[i]) * step;
      }
    }
    std::transform(totals.begin(), totals.begin() + count, values + at,
                   [](double total) { return static_cast<Real>(total); });
  }
}

absl::Status ScaledSum::Read(Array values, double divisor) const {
  const bool wide = values.type == DataType::kFloat64;
  if (values.count != size_ || !(wide || values.type == DataType::kFloat32)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the exact sum needs room for %d floats of 32 or 64 bits", size_));
  }
  for (const Tensor& tensor : tensors_) {
    if (wide) {
      ReadTensor(tensor, divisor, static_cast<double*>(values.data) + tensor.offset);
    } else {
      ReadTensor(tensor, divisor, static_cast<float*>(values.data) + tensor.offset);
    }
  }
  return absl::OkStatus();
}

void ScaledSum::Clear() {
  // Whoever still has the old ones, such as a reduction, keeps them as they are.
  if (sums_.use_count() > 1) sums_ = std::make_shared<Sums>(sums_->get_allocator());
  sums_->resize(size_);
  std::ranges::fill(*scales_, 0);
  for (Tensor& tensor : tensors_) tensor.parts.clear();
}

}  // namespace muster
