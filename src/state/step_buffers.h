#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "muster/state.h"

namespace muster {

// The part of a state that a step changes before it commits, such as BatchNorm's statistics. This
// keeps it as it was until the outcome is known, and then makes it the first member's everywhere.
class StepBuffers {
 public:
  // The buffers must have passed StateImage::Create().
  explicit StepBuffers(State buffers);

  bool empty() const { return before_.empty(); }

  void Remember();     // At the start of an attempt.
  void Restore();      // At its end.
  State remembered();  // The buffers as they were then, in this object's memory.

  // Takes this member's part of a sum whose result is, bit for bit, the first member's values.
  Array Stage(bool first_member);
  void ApplyStaged();

 private:
  void CopyOut(std::vector<std::int64_t>& copy) const;
  void CopyIn(const std::vector<std::int64_t>& copy) const;

  State buffers_;
  std::vector<std::span<std::byte>> parts_;  // In the order of their names.
  std::vector<std::int64_t> before_;
  std::vector<std::int64_t> staged_;
};

}  // namespace muster
