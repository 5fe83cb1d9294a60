#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include <absl/time/time.h>

namespace muster {

// Copies of the arrays that a step reduces in place, so that its work survives a reduction that
// fails. They are made only while they cost next to nothing beside that work.
class KeptInputs {
 public:
  void Clear() {
    inputs_.clear();
    used_ = 0;
  }

  // `work` is how long the step has computed.
  void Add(std::span<std::byte> memory, absl::Duration work) {
    const double room = std::min(kMostBytes, kBytesPerSecond * absl::ToDoubleSeconds(work));
    // Once one is lacking, a later one could not make up for it.
    const bool copies = static_cast<double>(used_ + memory.size()) <= room &&
                        (inputs_.empty() || inputs_.back().offset);
    inputs_.push_back({memory, copies ? std::optional(used_) : std::nullopt});
    if (!copies) return;
    copies_.resize(std::max(copies_.size(), used_ += memory.size()));
    std::ranges::copy(memory, copies_.data() + *inputs_.back().offset);
  }

  // `touched` has where each reduction that began was to write. False if one of those is lost.
  bool Restore(std::span<const void* const> touched) const {
    return std::ranges::all_of(inputs_, [&](const Input& input) {
      if (std::ranges::count(touched, input.memory.data()) == 0) return true;
      if (input.offset)
        std::copy_n(copies_.data() + *input.offset, input.memory.size(), input.memory.data());
      return input.offset.has_value();
    });
  }

 private:
  // A copy runs at about 5 GB/s, so this takes half a percent of a step.
  static constexpr double kBytesPerSecond = 25e6;
  static constexpr double kMostBytes = 256 << 20;

  struct Input {
    std::span<std::byte> memory;
    std::optional<std::size_t> offset;  // Of its copy.
  };

  std::vector<Input> inputs_;
  std::vector<std::byte> copies_;
  std::size_t used_ = 0;
};

}  // namespace muster
