#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"

// One buffer of a state: its rules, its text, and its bytes wherever they lie.
namespace muster {

inline constexpr std::uint64_t kMaxStateBytes = std::uint64_t{1} << 60U;  // So that sums fit.

void FillInShape(StateBuffer& buffer);

// InvalidArgument: the message names the buffer.
absl::Status CheckBuffer(const StateBuffer& buffer);
absl::Status BadBuffer(const StateBuffer& buffer, absl::string_view problem);

// As in `f32[2,3] "weights"` and `f32[2,3] at [2,0] of [4,3] "weights"`. Checkpoints store this
// form.
std::string DescribeBuffer(const StateBuffer& buffer);
std::optional<StateBuffer> ParseBuffer(absl::string_view text);  // It gets no memory.

// Takes the text up to the next `end`, and drops that too.
absl::string_view TakeUpTo(absl::string_view& text, char end);

// These copy, from the byte at `offset` on. FailedPrecondition: its device has failed.
absl::Status ReadBuffer(const StateBuffer& buffer, std::uint64_t offset,
                        std::span<std::byte> bytes);
absl::Status WriteBuffer(const StateBuffer& buffer, std::uint64_t offset,
                         std::span<const std::byte> bytes);

}  // namespace muster
