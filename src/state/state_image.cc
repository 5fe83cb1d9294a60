#include "state/state_image.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/array_bytes.h"
#include "base/status.h"
#include "base/text.h"
#include "state/xxh3.h"

namespace muster {
namespace {

constexpr std::size_t kPrefixBytes = 256;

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

absl::StatusOr<StateImage> StateImage::Create(State state, Use use) {
  std::ranges::sort(state, {}, &StateBuffer::name);
  const auto twice = std::ranges::adjacent_find(state, {}, &StateBuffer::name);
  if (twice != state.end()) return BadBuffer(*twice, "is given twice");

  StateImage image;
  for (StateBuffer& buffer : state) {
    FillInShape(buffer);
    MUSTER_RETURN_IF_ERROR(CheckBuffer(buffer));
    absl::StrAppend(&image.layout_, DescribeBuffer(buffer), "\n");
    if (image.layout_.size() > kMaxLayoutBytes) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the state's names and shapes take more than %s", HumanBytes(kMaxLayoutBytes)));
    }
    image.first_blocks_.push_back(image.blocks_.size());
    if (use == Use::kDescribe) continue;
    if (buffer.array.data == nullptr && buffer.array.count > 0) return BadBuffer(buffer, "is null");
    const std::span<std::byte> bytes = BytesOf(buffer.array);
    for (std::size_t offset = 0; offset < bytes.size(); offset += kBlockBytes) {
      image.blocks_.push_back(bytes.subspan(offset, std::min(kBlockBytes, bytes.size() - offset)));
    }
    image.bytes_ += bytes.size();
  }
  image.first_blocks_.push_back(image.blocks_.size());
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
  return XXH3_64bits_withSeed(bytes.data(), std::min(bytes.size(), kPrefixBytes), block);
}

absl::StatusOr<std::uint64_t> StateImage::PrefixHash(std::size_t block) const {
  Scratch scratch;
  MUSTER_ASSIGN_OR_RETURN(const auto prefix, Read(block, scratch, kPrefixBytes));
  return PrefixHash(block, prefix);
}

absl::StatusOr<std::uint64_t> StateImage::Hash() const {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::uint64_t> hashes, HashBuffers());
  return std::reduce(hashes.begin(), hashes.end());
}

absl::StatusOr<std::vector<std::uint64_t>> StateImage::HashBuffers() const {
  std::vector<std::uint64_t> hashes;
  Scratch scratch;
  for (const absl::string_view line : absl::StrSplit(layout_, '\n', absl::SkipEmpty())) {
    const std::size_t first = FirstBlock(hashes.size());
    // The seed keeps two buffers from changing places unseen.
    const std::uint64_t seed = XXH3_64bits(line.data(), line.size());
    std::uint64_t hash = seed;
    for (std::size_t block = first; block < FirstBlock(hashes.size() + 1); ++block) {
      MUSTER_ASSIGN_OR_RETURN(const auto bytes, Read(block, scratch));
      hash += Checksum(seed + (block - first), bytes);
    }
    hashes.push_back(hash);
  }
  return hashes;
}

const StateBuffer& StateImage::BufferOf(std::size_t block) const {
  return buffers_[std::ranges::upper_bound(first_blocks_, block) - first_blocks_.begin() - 1];
}

std::uint64_t StateImage::OffsetOf(std::size_t block) const {
  return blocks_[block].data() - BytesOf(BufferOf(block).array).data();
}

absl::StatusOr<std::span<const std::byte>> StateImage::Read(std::size_t block, Scratch& scratch,
                                                            std::size_t most) const {
  const std::size_t size = std::min(most, blocks_[block].size());
  if (!OnDevice(block)) return std::span<const std::byte>(blocks_[block].first(size));
  scratch.resize(size);
  MUSTER_RETURN_IF_ERROR(ReadBuffer(BufferOf(block), OffsetOf(block), scratch));
  return std::span<const std::byte>(scratch);
}

absl::Status StateImage::Write(std::size_t block, std::span<const std::byte> bytes) const {
  return WriteBuffer(BufferOf(block), OffsetOf(block), bytes);
}

}  // namespace muster
