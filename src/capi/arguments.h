#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/time/time.h>

#include "capi/call.h"
#include "muster/communicator.h"
#include "muster/data_type.h"

// Checks and converts what C passes.
namespace muster::capi {

absl::Status CheckStructSize(std::size_t size);

// Fills the caller's struct, which may be of another release. Fields unknown here become zero.
template <typename Struct>
void WriteStruct(Struct value, Struct* to, std::size_t size) {
  if (to == nullptr || !CheckStructSize(size).ok()) return;
  value.struct_size = size;
  std::memset(to, 0, size);
  std::memcpy(to, &value, std::min(size, sizeof value));
}

// Fields that the caller's release lacks keep their defaults. Those unknown here must be unset.
template <typename Struct>
absl::StatusOr<Struct> ReadStruct(const Struct* given, Struct defaults) {
  if (given == nullptr) return defaults;
  const std::size_t size = given->struct_size;
  MUSTER_RETURN_IF_ERROR(CheckStructSize(size));
  const std::size_t known = std::min(size, sizeof defaults);
  const std::span bytes(reinterpret_cast<const unsigned char*>(given), size);
  if (std::ranges::any_of(bytes.subspan(known), [](unsigned char byte) { return byte != 0; })) {
    return absl::UnimplementedError("an option is set that this library lacks; upgrade it");
  }
  std::memcpy(&defaults, given, known);
  return defaults;
}

absl::StatusOr<absl::Duration> DurationOf(const char* name, double seconds);

template <typename Enum>
absl::StatusOr<Enum> EnumOf(const char* name, std::int32_t number, Enum last) {
  if (number >= 0 && number <= static_cast<std::int32_t>(last)) return static_cast<Enum>(number);
  return absl::InvalidArgumentError(absl::StrCat(name, " cannot be ", number));
}

template <typename T>
absl::StatusOr<std::span<T>> SpanOf(const char* name, T* data, std::size_t count) {
  MUSTER_RETURN_IF_ERROR(CheckNotNull(data != nullptr || count == 0, name));
  return std::span<T>(data, count);
}

absl::StatusOr<std::string> BytesOf(const char* name, const void* data, std::size_t size);
absl::StatusOr<Items> TextsOf(const char* name, const char* const* texts, std::size_t count);
absl::StatusOr<Array> ArrayOf(void* data, std::size_t count, std::int32_t type,
                              const char* name = "data");
absl::StatusOr<Communicator::Options> ReadCommunicatorOptions(
    const muster_communicator_options* given);

inline absl::StatusOr<ReduceOp> OpOf(std::int32_t op) {
  return EnumOf("op", op, ReduceOp::kAverage);
}

inline std::optional<std::string> TextIfSet(const char* text) {
  return text != nullptr ? std::optional<std::string>(text) : std::nullopt;
}

inline std::optional<int> NumberIfSet(std::int32_t number) {
  return number != -1 ? std::optional(number) : std::nullopt;
}

}  // namespace muster::capi
