#include "state/step_buffers.h"

#include <algorithm>
#include <utility>

namespace muster {

StepBuffers::StepBuffers(State buffers) : buffers_(std::move(buffers)) {
  std::ranges::sort(buffers_, {}, &StateBuffer::name);
  std::size_t bytes = 0;
  for (const StateBuffer& buffer : buffers_) {
    parts_.emplace_back(static_cast<std::byte*>(buffer.array.data), buffer.array.bytes());
    bytes += buffer.array.bytes();
  }
  before_.resize((bytes + sizeof(std::int64_t) - 1) / sizeof(std::int64_t));
  staged_.resize(before_.size());
}

void StepBuffers::Remember() { CopyOut(before_); }
void StepBuffers::Restore() { CopyIn(before_); }
void StepBuffers::ApplyStaged() { CopyIn(staged_); }

State StepBuffers::remembered() {
  State state = buffers_;
  auto* next = reinterpret_cast<std::byte*>(before_.data());
  for (StateBuffer& buffer : state) {
    buffer.array.data = std::exchange(next, next + buffer.array.bytes());
  }
  return state;
}

Array StepBuffers::Stage(bool first_member) {
  std::ranges::fill(staged_, 0);
  if (first_member) CopyOut(staged_);
  return staged_;
}

void StepBuffers::CopyOut(std::vector<std::int64_t>& copy) const {
  auto* next = reinterpret_cast<std::byte*>(copy.data());
  for (const std::span<std::byte> part : parts_) next = std::ranges::copy(part, next).out;
}

void StepBuffers::CopyIn(const std::vector<std::int64_t>& copy) const {
  const auto* next = reinterpret_cast<const std::byte*>(copy.data());
  for (const std::span<std::byte> part : parts_) {
    std::copy_n(next, part.size(), part.begin());
    next += part.size();
  }
}

}  // namespace muster
