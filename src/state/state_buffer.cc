#include "state/state_buffer.h"

#include <algorithm>
#include <vector>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/array_bytes.h"
#include "base/text.h"
#include "state/device_copy.h"

namespace muster {
namespace {

using Numbers = std::vector<std::int64_t>;

// What the shape holds, unless that is absurd.
std::optional<std::size_t> ElementsOf(const Numbers& shape, DataType type) {
  const std::size_t size = SizeOf(type);
  std::uint64_t bytes = size;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  return bytes <= kMaxStateBytes ? std::optional(bytes / size) : std::nullopt;
}

bool LiesInItsTensor(const StateBuffer& buffer) {
  const Numbers& whole = buffer.global_shape;
  if (whole.empty()) return buffer.offset.empty();
  if (whole.size() != buffer.shape.size() || whole.size() != buffer.offset.size() ||
      !ElementsOf(whole, buffer.array.type)) {
    return false;
  }
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    if (buffer.offset[axis] < 0 || buffer.offset[axis] > whole[axis] - buffer.shape[axis])
      return false;
  }
  return true;
}

// Up to the next "]".
bool TakeNumbers(absl::string_view& text, Numbers& numbers) {
  const std::vector<absl::string_view> words = absl::StrSplit(TakeUpTo(text, ']'), ',');
  return std::ranges::all_of(
      words, [&](auto word) { return absl::SimpleAtoi(word, &numbers.emplace_back()); });
}

}  // namespace

void FillInShape(StateBuffer& buffer) {
  if (buffer.shape.empty()) buffer.shape = {static_cast<std::int64_t>(buffer.array.count)};
}

absl::Status BadBuffer(const StateBuffer& buffer, absl::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the state's buffer %s %s", Quoted(buffer.name), problem));
}

absl::Status CheckBuffer(const StateBuffer& buffer) {
  const auto list = [](const Numbers& numbers) { return absl::StrJoin(numbers, ", "); };
  if (buffer.name.empty()) return BadBuffer(buffer, "has no name");
  if (SizeOf(buffer.array.type) == 0) return BadBuffer(buffer, "has an unknown type");
  if (buffer.scalar && buffer.array.count != 1) return BadBuffer(buffer, "is no scalar");
  if (ElementsOf(buffer.shape, buffer.array.type) != buffer.array.count) {
    return BadBuffer(buffer, absl::StrFormat("has %d elements, which its shape [%s] does not hold",
                                             buffer.array.count, list(buffer.shape)));
  }
  if (LiesInItsTensor(buffer)) return absl::OkStatus();
  return BadBuffer(
      buffer, absl::StrFormat("has the shape [%s], which does not fit at [%s] in the shape [%s]",
                              list(buffer.shape), list(buffer.offset), list(buffer.global_shape)));
}

absl::string_view TakeUpTo(absl::string_view& text, char end) {
  const absl::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

std::string DescribeBuffer(const StateBuffer& buffer) {
  const std::string& name = buffer.name;
  std::string text =
      absl::StrFormat("%s[%s]", NameOf(buffer.array.type), absl::StrJoin(buffer.shape, ","));
  if (!buffer.global_shape.empty()) {
    absl::StrAppendFormat(&text, " at [%s] of [%s]", absl::StrJoin(buffer.offset, ","),
                          absl::StrJoin(buffer.global_shape, ","));
  }
  return absl::StrFormat(
      "%s \"%s\"", text,
      Printable(name) == name ? absl::Utf8SafeCEscape(name) : absl::CEscape(name));
}

std::optional<StateBuffer> ParseBuffer(absl::string_view text) {
  const auto* type = std::ranges::find(kDataTypes, TakeUpTo(text, '['), &DataTypeInfo::name);
  if (type == kDataTypes.end()) return std::nullopt;
  StateBuffer buffer;
  buffer.array.type = static_cast<DataType>(type - kDataTypes.begin());
  if (!TakeNumbers(text, buffer.shape)) return std::nullopt;
  if (absl::ConsumePrefix(&text, " at [") &&
      !(TakeNumbers(text, buffer.offset) && absl::ConsumePrefix(&text, " of [") &&
        TakeNumbers(text, buffer.global_shape))) {
    return std::nullopt;
  }
  const std::optional<std::size_t> count = ElementsOf(buffer.shape, buffer.array.type);
  if (!count || !LiesInItsTensor(buffer) || !absl::ConsumePrefix(&text, " \"") ||
      !absl::ConsumeSuffix(&text, "\"") || !absl::CUnescape(text, &buffer.name) ||
      buffer.name.empty()) {
    return std::nullopt;
  }
  buffer.array.count = *count;
  return buffer;
}

absl::Status ReadBuffer(const StateBuffer& buffer, std::uint64_t offset,
                        std::span<std::byte> bytes) {
  const auto own = BytesOf(buffer.array).subspan(offset, bytes.size());
  if (buffer.device) return CopyFromDevice(*buffer.device, own, bytes);
  std::ranges::copy(own, bytes.begin());
  return absl::OkStatus();
}

absl::Status WriteBuffer(const StateBuffer& buffer, std::uint64_t offset,
                         std::span<const std::byte> bytes) {
  const auto own = BytesOf(buffer.array).subspan(offset, bytes.size());
  if (buffer.device) return CopyToDevice(*buffer.device, bytes, own);
  std::ranges::copy(bytes, own.begin());
  return absl::OkStatus();
}

}  // namespace muster
