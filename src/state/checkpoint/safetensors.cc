#include "state/checkpoint/safetensors.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <set>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "base/text.h"

namespace muster {
namespace {

static_assert(std::endian::native == std::endian::little, "buffers are written as they lie");

constexpr std::uint64_t kMaxJsonBytes = 100'000'000;
constexpr const char* kMetadataKey = "__metadata__";

// By DataType's number.
constexpr std::array kTypeNames = {
    "U8",  "F32", "F64", "I64",  "F16",     "BF16",    "I8",          "I32",         "U32",
    "U64", "I16", "U16", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "C64"};
static_assert(kTypeNames.size() == kDataTypes.size());

// The name itself, if JSON can hold it and the format has no other use for it.
std::string KeyOf(const std::string& name, std::set<std::string>& taken) {
  std::string key = Printable(name);
  if (key != name || key == kMetadataKey) {
    while (!taken.insert(key).second) key += '\'';
  }
  return absl::StrReplaceAll(key, {{"\\", "\\\\"}, {"\"", "\\\""}});
}

}  // namespace

absl::StatusOr<std::string> SafetensorsHeader(const State& state, std::int64_t step) {
  std::set<std::string> taken = {kMetadataKey};
  for (const StateBuffer& buffer : state) taken.insert(buffer.name);

  // Transformers refuses a file whose metadata names no format.
  std::string json = absl::StrFormat(R"({"%s":{"format":"pt","step":"%d"})", kMetadataKey, step);
  std::uint64_t offset = 0;
  for (const StateBuffer& buffer : state) {
    const std::uint64_t end = offset + buffer.array.bytes();
    absl::StrAppendFormat(&json, R"(,"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                          KeyOf(buffer.name, taken),
                          kTypeNames[static_cast<std::size_t>(buffer.array.type)],
                          buffer.scalar ? "" : absl::StrJoin(buffer.shape, ","), offset, end);
    offset = end;
  }
  json += '}';
  while (json.size() % sizeof(std::uint64_t) != 0) json += ' ';

  const std::uint64_t length = json.size();
  if (length > kMaxJsonBytes) {
    return absl::InvalidArgumentError("the state's names and shapes take more than 100 MB");
  }
  std::string header(sizeof length, '\0');
  std::memcpy(header.data(), &length, sizeof length);
  return header + json;
}

}  // namespace muster
