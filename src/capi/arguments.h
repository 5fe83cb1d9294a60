#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/time/time.h>

#include "capi/call.h"
#include "muster/communicator.h"
#include "muster/data_type.h"
#include "muster/hosting.h"

// Checks and converts what C passes.
namespace muster::capi {

absl::Status CheckStructSize(std::size_t given, std::size_t own);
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

absl::StatusOr<ReduceOptions> OptionsOf(std::int32_t op, std::uint32_t flags);

constexpr Transport LastOf(Transport /*any*/) { return Transport::kSharedMemory; }
constexpr Algorithm LastOf(Algorithm /*any*/) { return Algorithm::kHalving; }
constexpr Hosting LastOf(Hosting /*any*/) { return Hosting::kProvided; }

// An option that is not set is NULL if it is text, -1 if it is a number, and zero if a duration.
template <typename Field, typename Value>
absl::Status ReadOption(const char* name, Field field, Value& value) {
  if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
    if (field != nullptr) value = absl::StrSplit(field, ',', absl::SkipWhitespace());
  } else if constexpr (std::is_pointer_v<Field>) {
    if (field != nullptr) value = field;
  } else if constexpr (std::is_same_v<Value, std::optional<int>>) {
    if (field != -1) value = field;
  } else if constexpr (std::is_same_v<Field, double>) {
    if (field == 0 && !std::is_same_v<Value, absl::Duration>) return absl::OkStatus();
    MUSTER_ASSIGN_OR_RETURN(value, DurationOf(name, field));
  } else if constexpr (std::is_enum_v<Value>) {
    MUSTER_ASSIGN_OR_RETURN(value, EnumOf(name, field, LastOf(value)));
  } else {
    value = static_cast<Value>(field);
  }
  return absl::OkStatus();
}

// The `fields` of the two functions below, for a table of base/option_tables.h.
#define MUSTER_VISIT_FIELD(name) visit(#name, given.name, own.name)
#define MUSTER_FIELDS(table) [](auto& given, auto& own, auto visit) { table(MUSTER_VISIT_FIELD); }

// Gives a struct the defaults of C++. One of another size gets only that, and is refused later.
template <typename Options, typename Struct, typename Fields>
void InitOptions(Struct* options, std::size_t size, Fields fields) {
  if (options != nullptr && size >= sizeof size) options->struct_size = size;
  if (options == nullptr || size != sizeof *options) return;
  *options = {.struct_size = size};
  const Options own;
  fields(*options, own, []<typename Field, typename Value>(auto, Field& field, const Value& value) {
    if constexpr (std::is_same_v<Value, absl::Duration>) field = absl::ToDoubleSeconds(value);
    if constexpr (std::is_same_v<Value, std::optional<int>>) field = value.value_or(-1);
    if constexpr (std::is_scalar_v<Value>) field = static_cast<Field>(value);
  });
}

// Null gives the defaults.
template <typename Options, typename Struct, typename Fields>
absl::StatusOr<Options> ReadOptions(const Struct* given, Fields fields) {
  Options own;
  if (given == nullptr) return own;
  absl::Status status = CheckStructSize(given->struct_size, sizeof *given);
  MUSTER_RETURN_IF_ERROR(status);
  fields(*given, own, [&](auto name, auto field, auto& value) {
    status.Update(ReadOption(name, field, value));
  });
  MUSTER_RETURN_IF_ERROR(status);
  return own;
}

}  // namespace muster::capi
