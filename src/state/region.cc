#include "state/region.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/status.h"
#include "state/state_buffer.h"

namespace muster {
namespace {

const std::vector<std::int64_t>& GlobalShapeOf(const StateBuffer& buffer) {
  return buffer.global_shape.empty() ? buffer.shape : buffer.global_shape;
}

// A program that has come to say where its parts lie still opens the checkpoints from before.
bool IsUnplacedCopy(const StateBuffer& own, const StateBuffer& theirs) {
  return theirs.global_shape.empty() && theirs.shape == own.shape;
}

}  // namespace

bool CanReceive(const StateBuffer& own, const StateBuffer& theirs) {
  return own.array.type == theirs.array.type &&
         (GlobalShapeOf(own) == GlobalShapeOf(theirs) || IsUnplacedCopy(own, theirs));
}

StateBuffer WholeOf(const StateBuffer& part) {
  const std::vector<std::int64_t>& shape = GlobalShapeOf(part);
  const auto count = std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
  return {.name = part.name,
          .array = {nullptr, count, part.array.type},
          .shape = shape,
          .scalar = part.scalar && count == 1,
          .global_shape = shape,
          .offset = std::vector<std::int64_t>(shape.size())};
}

Overlap::Overlap(const StateBuffer& source, const StateBuffer& target)
    : run_bytes_(SizeOf(source.array.type)) {
  const auto start = [&](const StateBuffer& buffer, std::size_t axis) {
    return buffer.offset.empty() || IsUnplacedCopy(target, source) ? 0 : buffer.offset[axis];
  };
  Offsets stride = {run_bytes_, run_bytes_};
  for (std::size_t axis = source.shape.size(); axis-- > 0;) {
    const std::int64_t from = start(source, axis);
    const std::int64_t to = start(target, axis);
    const std::int64_t begin = std::max(from, to);
    const std::int64_t end = std::min(from + source.shape[axis], to + target.shape[axis]);
    if (end <= begin) {
      runs_ = 0;
      return;
    }
    first_.source += (begin - from) * stride.source;
    first_.target += (begin - to) * stride.target;
    if (stride.source == run_bytes_ && stride.target == run_bytes_) {
      run_bytes_ *= end - begin;
    } else {
      axes_.push_back({static_cast<std::uint64_t>(end - begin), stride});
      runs_ *= end - begin;
    }
    stride = {stride.source * source.shape[axis], stride.target * target.shape[axis]};
  }
}

Overlap::Offsets Overlap::StartOf(std::uint64_t run) const {
  Offsets start = first_;
  for (const Axis& axis : axes_) {
    start.source += run % axis.extent * axis.stride.source;
    start.target += run % axis.extent * axis.stride.target;
    run /= axis.extent;
  }
  return start;
}

std::uint64_t Overlap::FirstRunAfter(std::uint64_t begin) const {
  std::uint64_t low = 0;
  for (std::uint64_t high = runs_; low < high;) {
    const std::uint64_t middle = std::midpoint(low, high);
    if (StartOf(middle).source + run_bytes_ <= begin) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

bool Overlap::Touches(std::uint64_t begin, std::uint64_t size) const {
  const std::uint64_t run = FirstRunAfter(begin);
  return run < runs_ && StartOf(run).source < begin + size;
}

absl::Status Overlap::Copy(std::uint64_t begin, std::span<const std::byte> bytes,
                           const StateBuffer& target) const {
  const std::uint64_t end = begin + bytes.size();
  for (std::uint64_t run = FirstRunAfter(begin); run < runs_; ++run) {
    const Offsets start = StartOf(run);
    if (start.source >= end) break;
    const std::uint64_t from = std::max(start.source, begin);
    const std::uint64_t size = std::min(start.source + run_bytes_, end) - from;
    MUSTER_RETURN_IF_ERROR(WriteBuffer(target, start.target + (from - start.source),
                                       bytes.subspan(from - begin, size)));
  }
  return absl::OkStatus();
}

}  // namespace muster
