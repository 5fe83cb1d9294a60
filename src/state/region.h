#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "muster/state.h"

// How the parts of one tensor relate, when ranks have cut it in different ways. A buffer with no
// global shape counts as a whole tensor. All shapes here are filled in.
namespace muster {

// Whether `own` is a place for the tensor that `theirs` is a part of.
bool CanReceive(const StateBuffer& own, const StateBuffer& theirs);

// All of the tensor, with no memory.
StateBuffer WholeOf(const StateBuffer& part);

// The elements that a source and a target have in common, as runs of bytes that are contiguous in
// both. CanReceive(target, source) must hold.
class Overlap {
 public:
  Overlap(const StateBuffer& source, const StateBuffer& target);

  std::uint64_t bytes() const { return runs_ * run_bytes_; }
  // Whether any of it is among so many of the source's bytes from `begin` on.
  bool Touches(std::uint64_t begin, std::uint64_t size) const;
  // Takes the source's bytes from `begin` on, and writes those that `target` has.
  absl::Status Copy(std::uint64_t begin, std::span<const std::byte> bytes,
                    const StateBuffer& target) const;

 private:
  struct Offsets {
    std::uint64_t source = 0;
    std::uint64_t target = 0;
  };
  struct Axis {
    std::uint64_t extent = 0;
    Offsets stride;
  };

  Offsets StartOf(std::uint64_t run) const;
  std::uint64_t FirstRunAfter(std::uint64_t begin) const;  // That ends there or later.

  Offsets first_;
  std::vector<Axis> axes_;  // Those that the runs do not span, the innermost first.
  std::uint64_t runs_ = 1;
  std::uint64_t run_bytes_ = 0;
};

}  // namespace muster
