#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <ranges>
#include <string>
#include <type_traits>
#include <variant>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "base/limits.h"
#include "muster/v1/coordinator.pb.h"

// A table pairs the members of a struct with the fields of its protobuf message, and serves both
// directions: it copies from whichever of the two is const. It is an overload of this form:
//
//   void Table(Is<Abort> auto& abort, auto& wire, Codec& codec) {
//     MUSTER_FIELD(quorum, abort.quorum);
//     codec.Require(abort.quorum != QuorumId{}, "quorum id");
//   }
#define MUSTER_FIELD(name, value)                                                  \
  do {                                                                             \
    if constexpr (kIsConst<decltype(wire)>) {                                      \
      codec.Read(wire.name(), value, #name);                                       \
    } else if constexpr (requires { wire.mutable_##name(); }) {                    \
      codec.Write(value, *wire.mutable_##name());                                  \
    } else {                                                                       \
      wire.set_##name(static_cast<decltype(wire.name())>(Codec::NumberOf(value))); \
    }                                                                              \
  } while (false)

// For a std::optional, and for one kind of a std::variant, which is a oneof on the wire.
#define MUSTER_OPTIONAL(name, value) \
  if (auto* set = IfSet(value, wire.has_##name())) MUSTER_FIELD(name, *set)
#define MUSTER_KIND(name, Kind, value) \
  if (auto* set = IfKind<Kind>(value, wire.has_##name())) MUSTER_FIELD(name, *set)
// For a kind whose only member travels as the field.
#define MUSTER_KIND_MEMBER(name, Kind, member, value) \
  if (auto* set = IfKind<Kind>(value, wire.has_##name())) MUSTER_FIELD(name, set->member)

namespace muster::tables {

template <typename T, typename Struct>
concept Is = std::same_as<std::remove_const_t<T>, Struct>;

template <typename Reference>
constexpr bool kIsConst = std::is_const_v<std::remove_reference_t<Reference>>;

auto* IfSet(auto& optional, bool on_wire) {
  if constexpr (!kIsConst<decltype(optional)>) {
    if (on_wire) optional.emplace();
  }
  return optional ? &*optional : nullptr;
}

template <typename Kind>
auto* IfKind(auto& variant, bool on_wire) {
  if constexpr (kIsConst<decltype(variant)>) {
    return std::get_if<Kind>(&variant);
  } else {
    return on_wire ? &variant.template emplace<Kind>() : nullptr;
  }
}

inline void Put(const absl::Status& status, v1::Error& wire) {
  wire.set_code(static_cast<int>(status.code()));
  wire.set_message(std::string(status.message()));
}

inline absl::Status StatusFrom(const v1::Error& wire) {
  const bool known = wire.code() >= 0 && wire.code() <= Raw(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(wire.code()) : absl::StatusCode::kUnknown,
          wire.message()};
}

// The largest value means never.
inline absl::Duration FromMicros(std::int64_t micros) {
  if (micros == std::numeric_limits<std::int64_t>::max()) return absl::InfiniteDuration();
  return absl::Microseconds(std::max<std::int64_t>(micros, 0));
}

// Free text, which both ends cut to `limit`.
template <typename String>
struct Cut {
  explicit Cut(String& whole, std::size_t most = kMaxReasonBytes) : text(whole), limit(most) {}

  String& text;
  std::size_t limit;
};

// Copies fields, and keeps the first that is out of range. Only a reader heeds that.
class Codec {
 public:
  void Require(bool in_range, const char* field) {
    if (in_range || !error_.ok()) return;
    error_ = absl::InvalidArgumentError(absl::StrCat("the ", field, " is out of range"));
  }

  void RequireWithin(std::int64_t value, std::int64_t least, std::int64_t most, const char* field) {
    Require(value >= least && value <= most, field);
  }

  const absl::Status& error() const { return error_; }

  // Times travel as microseconds.
  template <typename T>
  static auto NumberOf(const T& value) {
    if constexpr (Is<T, absl::Duration>) {
      return absl::ToInt64Microseconds(value);
    } else if constexpr (Is<T, absl::Time>) {
      return absl::ToUnixMicros(value);
    } else if constexpr (std::is_enum_v<T>) {
      return Raw(value);
    } else {
      return value;
    }
  }

  template <typename Wire, typename Value, typename T = std::remove_reference_t<Value>>
  void Read(const Wire& wire, Value&& value, const char* field) {
    if constexpr (std::is_arithmetic_v<T> || Is<T, std::string>) {
      value = wire;
    } else if constexpr (Is<T, absl::Duration>) {
      value = FromMicros(wire);
    } else if constexpr (Is<T, absl::Time>) {
      value = absl::FromUnixMicros(wire);
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(wire);
      Require(static_cast<Wire>(Raw(value)) == wire, field);
      if constexpr (Is<T, ReplicaId>) RequireWithin(wire, 0, kMaxRanks - 1, "rank");
    } else if constexpr (Is<T, Cut<std::string>>) {
      value.text = wire.substr(0, value.limit);
    } else if constexpr (Is<T, absl::Status>) {
      value = StatusFrom(wire);
    } else if constexpr (std::ranges::range<T>) {
      for (int i = 0; i < wire.size() && error_.ok(); ++i)
        Read(wire[i], value.emplace_back(), field);
    } else if constexpr (!std::is_empty_v<T>) {
      Table(value, wire, *this);
    }
  }

  // To a field that is no number.
  template <typename T, typename Wire>
  void Write(const T& value, Wire& wire) {
    if constexpr (Is<T, std::string>) {
      wire = value;
    } else if constexpr (Is<T, Cut<const std::string>>) {
      wire = value.text.substr(0, value.limit);
    } else if constexpr (Is<T, absl::Status>) {
      // An error may quote a reason of full length.
      Put({value.code(), value.message().substr(0, 2 * kMaxReasonBytes)}, wire);
    } else if constexpr (!std::ranges::range<T>) {
      if constexpr (!std::is_empty_v<T>) Table(value, wire, *this);
    } else if constexpr (std::is_class_v<typename Wire::value_type>) {
      for (const auto& item : value) Write(item, *wire.Add());
    } else {
      for (const auto& item : value) wire.Add(NumberOf(item));
    }
  }

 private:
  absl::Status error_;
};

template <typename Wire>
Wire ToWire(const auto& value) {
  Wire wire;
  Codec().Write(value, wire);
  return wire;
}

template <typename Wire>
std::string ToBytes(const auto& value) {
  return ToWire<Wire>(value).SerializeAsString();
}

// InvalidArgument: the message names the field that is out of range.
template <typename T>
absl::StatusOr<T> FromWire(const auto& wire) {
  Codec codec;
  T value = {};
  codec.Read(wire, value, "message");
  if (!codec.error().ok()) return codec.error();
  return value;
}

template <typename T, typename Wire>
absl::StatusOr<T> FromBytes(absl::string_view bytes) {
  Wire wire;
  if (!wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return absl::InvalidArgumentError("it is malformed");
  return FromWire<T>(wire);
}

}  // namespace muster::tables
