#include "capi/arguments.h"

#include <algorithm>

#include "base/release.h"

namespace muster::capi {

absl::Status CheckStructSize(std::size_t given, std::size_t own) {
  if (given == own) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "struct_size is ", given, ", and the struct of Muster ", Release(), " has ", own,
      " bytes; set it as the init functions do, and build against that release's muster.h"));
}

absl::StatusOr<absl::Duration> DurationOf(const char* name, double seconds) {
  if (seconds >= 0) return absl::Seconds(seconds);
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", seconds, "; it must be zero or more"));
}

absl::StatusOr<std::string> BytesOf(const char* name, const void* data, std::size_t size) {
  MUSTER_ASSIGN_OR_RETURN(const auto bytes, SpanOf(name, static_cast<const char*>(data), size));
  return std::string(bytes.begin(), bytes.end());
}

absl::StatusOr<Items> TextsOf(const char* name, const char* const* texts, std::size_t count) {
  MUSTER_ASSIGN_OR_RETURN(const auto given, SpanOf(name, texts, count));
  if (std::ranges::count(given, nullptr) > 0) {
    return absl::InvalidArgumentError(absl::StrCat("one of ", name, " is NULL"));
  }
  return Items(given.begin(), given.end());
}

absl::StatusOr<Array> ArrayOf(void* data, std::size_t count, std::int32_t type, const char* name) {
  MUSTER_RETURN_IF_ERROR(CheckNotNull(data != nullptr || count == 0, name));
  MUSTER_ASSIGN_OR_RETURN(const DataType known, EnumOf("type", type, DataType::kBool));
  return Array(data, count, known);
}

absl::StatusOr<ReduceOptions> OptionsOf(std::int32_t op, std::uint32_t flags) {
  if ((flags & ~std::uint32_t{MUSTER_FAST_ORDER | MUSTER_QUANTIZED}) != 0) {
    return absl::InvalidArgumentError(absl::StrCat("flags cannot be ", flags));
  }
  MUSTER_ASSIGN_OR_RETURN(const ReduceOp known, OpOf(op));
  using enum ReduceOrder;
  return ReduceOptions{.op = known,
                       .order = (flags & MUSTER_FAST_ORDER) != 0 ? kFast : kFixed,
                       .quantized = (flags & MUSTER_QUANTIZED) != 0};
}

}  // namespace muster::capi
