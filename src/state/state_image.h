#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"

namespace muster {

// A buffer's type, shape and name, as in `f32[2,3] "weights"`. Checkpoints store this form.
std::string DescribeBuffer(const StateBuffer& buffer);
std::optional<StateBuffer> ParseBuffer(absl::string_view text);  // It gets no memory.

// Takes the text up to the next `end`, and drops that too.
absl::string_view TakeUpTo(absl::string_view& text, char end);

// A replica's buffers in the order of their names, cut into blocks. It does not own the memory.
class StateImage {
 public:
  static constexpr std::size_t kBlockBytes = std::size_t{256} << 10U;
  static constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 60U;  // So that sums fit.
  static constexpr std::size_t kMaxLayoutBytes = std::size_t{64} << 20U;

  // To describe a state takes no memory, and its image has no blocks.
  enum class Use : std::uint8_t { kDescribe, kRead, kReadAndWrite };

  // InvalidArgument: the message names the buffer.
  static absl::StatusOr<StateImage> Create(State state, Use use = Use::kReadAndWrite);

  const State& buffers() const { return buffers_; }  // With their shapes filled in.
  std::span<const std::span<std::byte>> blocks() const { return blocks_; }
  std::uint64_t bytes() const { return bytes_; }

  // A line of DescribeBuffer() for each.
  const std::string& layout() const { return layout_; }

  // `source` has the other layout, and is words such as "rank 2".
  //   FailedPrecondition: the message shows the first buffer that differs.
  absl::Status CheckLayout(absl::string_view other, absl::string_view source) const;

  // The buffers that a layout() describes, with no memory. DataLoss: that is no layout.
  static absl::StatusOr<State> ParseLayout(absl::string_view layout);

  // Of one block, and of its position.
  static std::uint64_t Checksum(std::size_t block, std::span<const std::byte> bytes);
  std::uint64_t Checksum(std::size_t block) const { return Checksum(block, blocks_[block]); }
  // The same for the block's first 256 bytes, which tells most blocks that differ for next to
  // nothing.
  static std::uint64_t PrefixHash(std::size_t block, std::span<const std::byte> bytes);
  std::uint64_t PrefixHash(std::size_t block) const { return PrefixHash(block, blocks_[block]); }
  std::uint64_t Hash() const;
  std::vector<std::uint64_t> HashBuffers() const;  // Each with its name, type and shape.

 private:
  StateImage() = default;

  State buffers_;
  std::vector<std::span<std::byte>> blocks_;
  std::uint64_t bytes_ = 0;
  std::string layout_;
};

}  // namespace muster
