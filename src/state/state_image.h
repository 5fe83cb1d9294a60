#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"
#include "state/state_buffer.h"

namespace muster {

// A replica's buffers in the order of their names, cut into blocks. It does not own the memory.
class StateImage {
 public:
  static constexpr std::size_t kBlockBytes = std::size_t{256} << 10U;
  static constexpr std::size_t kMaxLayoutBytes = std::size_t{64} << 20U;

  using Scratch = std::vector<std::byte>;

  // To describe a state takes no memory, and its image has no blocks.
  enum class Use : std::uint8_t { kDescribe, kRead, kReadAndWrite };

  // InvalidArgument: the message names the buffer.
  static absl::StatusOr<StateImage> Create(State state, Use use = Use::kReadAndWrite);

  const State& buffers() const { return buffers_; }  // With their shapes filled in.
  std::uint64_t bytes() const { return bytes_; }

  // Those on a device are only addresses.
  std::span<const std::span<std::byte>> blocks() const { return blocks_; }
  bool OnDevice(std::size_t block) const { return BufferOf(block).device.has_value(); }
  std::size_t FirstBlock(std::size_t buffer) const { return first_blocks_[buffer]; }

  // The block where it lies, or else in `scratch`.
  absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch) const {
    return Read(block, scratch, kBlockBytes);
  }
  absl::Status Write(std::size_t block, std::span<const std::byte> bytes) const;

  // A line of DescribeBuffer() for each.
  const std::string& layout() const { return layout_; }

  // `source` has the other layout, and is words such as "rank 2".
  //   FailedPrecondition: the message shows the first buffer that differs.
  absl::Status CheckLayout(absl::string_view other, absl::string_view source) const;

  // The buffers that a layout() describes, with no memory. DataLoss: that is no layout.
  static absl::StatusOr<State> ParseLayout(absl::string_view layout);

  // Of one block, and of its position.
  static std::uint64_t Checksum(std::size_t block, std::span<const std::byte> bytes);
  // The same for the block's first 256 bytes, which tells most blocks that differ for next to
  // nothing.
  static std::uint64_t PrefixHash(std::size_t block, std::span<const std::byte> bytes);
  absl::StatusOr<std::uint64_t> PrefixHash(std::size_t block) const;
  absl::StatusOr<std::uint64_t> Hash() const;
  // Each with its name, type and shape.
  absl::StatusOr<std::vector<std::uint64_t>> HashBuffers() const;

 private:
  StateImage() = default;

  const StateBuffer& BufferOf(std::size_t block) const;
  std::uint64_t OffsetOf(std::size_t block) const;
  absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch,
                                                  std::size_t most) const;

  State buffers_;
  std::vector<std::span<std::byte>> blocks_;
  std::vector<std::size_t> first_blocks_;  // Of each buffer, and then the number of blocks.
  std::uint64_t bytes_ = 0;
  std::string layout_;
};

}  // namespace muster
