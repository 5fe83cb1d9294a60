#include "state/state_image.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same hashes, from the widest vectors that the processor has.
#endif

#include "base/array_bytes.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

absl::Status BadBuffer(const StateBuffer& buffer, absl::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the state's buffer %s %s", Quoted(buffer.name), problem));
}

// What the shape holds, unless that is absurd.
std::optional<std::size_t> ElementsOf(const StateBuffer& buffer) {
  const std::size_t size = SizeOf(buffer.array.type);
  std::uint64_t bytes = size;
  for (const std::int64_t extent : buffer.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  return bytes <= StateImage::kMaxBytes ? std::optional(bytes / size) : std::nullopt;
}

absl::Status CheckBuffer(const StateBuffer& buffer) {
  if (buffer.name.empty()) return BadBuffer(buffer, "has no name");
  if (SizeOf(buffer.array.type) == 0) return BadBuffer(buffer, "has an unknown type");
  if (buffer.scalar && buffer.array.count != 1) return BadBuffer(buffer, "is no scalar");
  if (ElementsOf(buffer) == buffer.array.count) return absl::OkStatus();
  return BadBuffer(buffer, absl::StrFormat("has %d elements, which its shape [%s] does not hold",
                                           buffer.array.count, absl::StrJoin(buffer.shape, ", ")));
}

// Two stripes that land on the same memory would spoil each other's checksums.
absl::Status CheckDisjoint(State state) {
  std::erase_if(state, [](const StateBuffer& buffer) { return buffer.array.count == 0; });
  std::ranges::sort(state, {}, [](const StateBuffer& buffer) { return buffer.array.data; });
  for (std::size_t i = 1; i < state.size(); ++i) {
    const std::span<std::byte> before = BytesOf(state[i - 1].array);
    if (std::less<>()(BytesOf(state[i].array).data(), before.data() + before.size())) {
      return BadBuffer(state[i], absl::StrFormat("shares memory with %s; give it once",
                                                 Quoted(state[i - 1].name)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::string_view TakeUpTo(absl::string_view& text, char end) {
  const absl::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

std::string DescribeBuffer(const StateBuffer& buffer) {
  const std::string& name = buffer.name;
  return absl::StrFormat(
      "%s[%s] \"%s\"", NameOf(buffer.array.type), absl::StrJoin(buffer.shape, ","),
      Printable(name) == name ? absl::Utf8SafeCEscape(name) : absl::CEscape(name));
}

std::optional<StateBuffer> ParseBuffer(absl::string_view text) {
  const auto* type = std::ranges::find(kDataTypes, TakeUpTo(text, '['), &DataTypeInfo::name);
  if (type == kDataTypes.end()) return std::nullopt;
  StateBuffer buffer;
  buffer.array.type = static_cast<DataType>(type - kDataTypes.begin());
  for (const absl::string_view extent : absl::StrSplit(TakeUpTo(text, ']'), ',')) {
    if (!absl::SimpleAtoi(extent, &buffer.shape.emplace_back())) return std::nullopt;
  }
  const std::optional<std::size_t> count = ElementsOf(buffer);
  if (!count || !absl::ConsumePrefix(&text, " \"") || !absl::ConsumeSuffix(&text, "\"") ||
      !absl::CUnescape(text, &buffer.name) || buffer.name.empty()) {
    return std::nullopt;
  }
  buffer.array.count = *count;
  return buffer;
}

absl::StatusOr<StateImage> StateImage::Create(State state, Use use) {
  std::ranges::sort(state, {}, &StateBuffer::name);
  const auto twice = std::ranges::adjacent_find(state, {}, &StateBuffer::name);
  if (twice != state.end()) return BadBuffer(*twice, "is given twice");

  StateImage image;
  for (StateBuffer& buffer : state) {
    if (buffer.shape.empty()) buffer.shape = {static_cast<std::int64_t>(buffer.array.count)};
    MUSTER_RETURN_IF_ERROR(CheckBuffer(buffer));
    absl::StrAppend(&image.layout_, DescribeBuffer(buffer), "\n");
    if (image.layout_.size() > kMaxLayoutBytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the state's names and shapes take more than %s", HumanBytes(kMaxLayoutBytes)));
    }
    if (use == Use::kDescribe) continue;
    if (buffer.array.data == nullptr && buffer.array.count > 0) return BadBuffer(buffer, "is null");
    const std::span<std::byte> bytes = BytesOf(buffer.array);
    for (std::size_t offset = 0; offset < bytes.size(); offset += kBlockBytes) {
      image.blocks_.push_back(bytes.subspan(offset, std::min(kBlockBytes, bytes.size() - offset)));
    }
    image.bytes_ += bytes.size();
  }
  if (use == Use::kReadAndWrite) MUSTER_RETURN_IF_ERROR(CheckDisjoint(state));
  image.buffers_ = std::move(state);
  return image;
}

absl::Status StateImage::CheckLayout(absl::string_view other, absl::string_view source) const {
  if (other == layout_) return absl::OkStatus();
  const auto [here, there] = std::ranges::mismatch(layout_, other);
  const auto common = static_cast<std::size_t>(here - layout_.begin());
  const std::size_t start = absl::string_view(layout_).substr(0, common).rfind('\n') + 1;
  const auto line = [start](absl::string_view layout) {
    constexpr std::size_t kShown = 300;
    const absl::string_view rest = layout.substr(start, kShown);
    return rest.empty() ? "nothing more" : Printable(rest.substr(0, rest.find('\n')));
  };
  return absl::FailedPreconditionError(absl::StrFormat(
      "this replica's state does not match the job's: it has %s where %s has %s. Every "
      "replica must give the same names, types and shapes",
      line(layout_), source, line(other)));
}

absl::StatusOr<State> StateImage::ParseLayout(absl::string_view layout) {
  State state;
  for (const absl::string_view line : absl::StrSplit(layout, '\n', absl::SkipEmpty())) {
    std::optional<StateBuffer> buffer = ParseBuffer(line);
    if (!buffer) return absl::DataLossError("it described a buffer as " + Quoted(line));
    state.push_back(*std::move(buffer));
  }
  return state;
}

std::uint64_t StateImage::Checksum(std::size_t block, std::span<const std::byte> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), block);
}

std::uint64_t StateImage::PrefixHash(std::size_t block, std::span<const std::byte> bytes) {
  constexpr std::size_t kPrefixBytes = 256;
  return XXH3_64bits_withSeed(bytes.data(), std::min(bytes.size(), kPrefixBytes), block);
}

std::uint64_t StateImage::Hash() const {
  std::uint64_t hash = XXH3_64bits(layout_.data(), layout_.size());
  for (std::size_t block = 0; block < blocks_.size(); ++block) hash += Checksum(block);
  return hash;
}

std::vector<std::uint64_t> StateImage::HashBuffers() const {
  std::vector<std::uint64_t> hashes;
  for (const absl::string_view line : absl::StrSplit(layout_, '\n', absl::SkipEmpty())) {
    const std::span<std::byte> bytes = BytesOf(buffers_[hashes.size()].array);
    hashes.push_back(
        XXH3_64bits_withSeed(bytes.data(), bytes.size(), XXH3_64bits(line.data(), line.size())));
  }
  return hashes;
}

}  // namespace muster
