#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace muster {

// The numbers travel between ranks, so they never change. A replica's state may have any of these.
enum class DataType : std::uint8_t {
  kUint8 = 0,
  kFloat32 = 1,
  kFloat64 = 2,
  kInt64 = 3,
  kFloat16 = 4,
  kBFloat16 = 5,
  kInt8 = 6,
  kInt32 = 7,
  kUint32 = 8,
  kUint64 = 9,
  kInt16 = 10,
  kUint16 = 11,
  // No reduction takes these.
  kBool = 12,
  kFloat8E4M3 = 13,
  kFloat8E5M2 = 14,
  kFloat8E4M3Fnuz = 15,
  kFloat8E5M2Fnuz = 16,
  kComplex64 = 17,
};

struct DataTypeInfo {
  const char* name;
  std::size_t size;
};

// By DataType's number.
inline constexpr std::array<DataTypeInfo, 18> kDataTypes = {{{"u8", 1},
                                                             {"f32", 4},
                                                             {"f64", 8},
                                                             {"i64", 8},
                                                             {"f16", 2},
                                                             {"bf16", 2},
                                                             {"i8", 1},
                                                             {"i32", 4},
                                                             {"u32", 4},
                                                             {"u64", 8},
                                                             {"i16", 2},
                                                             {"u16", 2},
                                                             {"bool", 1},
                                                             {"f8e4m3", 1},
                                                             {"f8e5m2", 1},
                                                             {"f8e4m3fnuz", 1},
                                                             {"f8e5m2fnuz", 1},
                                                             {"c64", 8}}};

// Zero for a number that is no type.
constexpr std::size_t SizeOf(DataType type) {
  const auto index = static_cast<std::size_t>(type);
  return index < kDataTypes.size() ? kDataTypes[index].size : 0;
}

constexpr const char* NameOf(DataType type) {
  return SizeOf(type) != 0 ? kDataTypes[static_cast<std::size_t>(type)].name : "unknown type";
}

// Whether the reductions take it.
constexpr bool CanReduce(DataType type) { return type < DataType::kBool; }

constexpr DataType DataTypeOf(const std::uint8_t* /*element*/) { return DataType::kUint8; }
constexpr DataType DataTypeOf(const float* /*element*/) { return DataType::kFloat32; }
constexpr DataType DataTypeOf(const double* /*element*/) { return DataType::kFloat64; }
constexpr DataType DataTypeOf(const std::int64_t* /*element*/) { return DataType::kInt64; }
constexpr DataType DataTypeOf(const std::int8_t* /*element*/) { return DataType::kInt8; }
constexpr DataType DataTypeOf(const std::int32_t* /*element*/) { return DataType::kInt32; }
constexpr DataType DataTypeOf(const std::uint32_t* /*element*/) { return DataType::kUint32; }
constexpr DataType DataTypeOf(const std::uint64_t* /*element*/) { return DataType::kUint64; }
constexpr DataType DataTypeOf(const std::int16_t* /*element*/) { return DataType::kInt16; }
constexpr DataType DataTypeOf(const std::uint16_t* /*element*/) { return DataType::kUint16; }
constexpr DataType DataTypeOf(const bool* /*element*/) { return DataType::kBool; }

// A view of the caller's own elements: contiguous, writable, and aligned for their type.
struct Array {
  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::kUint8;

  Array() = default;
  Array(void* first, std::size_t length, DataType element)
      : data(first), count(length), type(element) {}

  // From a std::vector, std::array, std::span or the like.
  template <typename Range>
    requires requires(Range& range) {
      DataTypeOf(range.data());
      static_cast<void*>(range.data());
    }
  Array(Range&& range)  // NOLINT(google-explicit-constructor, *-missing-std-forward)
      : Array(range.data(), static_cast<std::size_t>(range.size()), DataTypeOf(range.data())) {}

  std::size_t bytes() const { return count * SizeOf(type); }
};

// The same, for elements that are only read.
struct ConstArray {
  const void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::kUint8;

  ConstArray() = default;
  ConstArray(const void* first, std::size_t length, DataType element)
      : data(first), count(length), type(element) {}
  ConstArray(Array array)  // NOLINT(google-explicit-constructor)
      : ConstArray(array.data, array.count, array.type) {}

  template <typename Range>
    requires requires(const Range& range) { DataTypeOf(range.data()); }
  ConstArray(const Range& range)  // NOLINT(google-explicit-constructor)
      : ConstArray(range.data(), static_cast<std::size_t>(range.size()), DataTypeOf(range.data())) {
  }

  std::size_t bytes() const { return count * SizeOf(type); }
};

}  // namespace muster
